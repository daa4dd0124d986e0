"""Finds a config's secrets, and replaces them with ``***`` before anything is written."""

import json
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from omegaconf import DictConfig, OmegaConf

from expmgr.config import secret_forms as forms
from expmgr.config.references import sources
from expmgr.config.secret_forms import MASK, mask_uri
from expmgr.config.tree import change_leaves, flatten, is_under

__all__ = ["MASK", "Secrets", "mask_uri"]

_OPTION = re.compile(r"([+~-]*)([\w.-]+)(=.*)?", re.DOTALL)
# Replacing a shorter value wherever it occurs would garble text, and so give the value away.
_SHORTEST_SCRUBBED = 4
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w+)")
# No setting holds such a text by chance, as it might a password like "postgres".
_RANDOM = re.compile(r"(?=.*[A-Za-z])(?=.*\d)[\w.+/=~-]{16,}")
_MAY_BE_A_PASSWORD = re.compile(r"(?=.*[A-Za-z])(?=.*\d)[^\s/]{8,200}")
_MAY_BE_LEARNED = re.compile(r"(?=.*[A-Za-z])(?=.*\d).{12,4096}")
_learned = deque[str](maxlen=256)


@dataclass(frozen=True)
class Secrets:
    """Holds one config's secrets: the keys ``named`` in ``run.secrets``, and all the secret ``values`` found."""

    named: tuple[str, ...] = ()
    values: tuple[str, ...] = ()

    @classmethod
    def find(cls, resolved: Mapping[str, Any], named: Iterable[str]) -> "Secrets":
        rule = cls(tuple(named))
        values = {secret for key, value in flatten(resolved).items() for secret in rule._found_in(key, value)}
        return cls(rule.named, tuple(sorted(values, key=len, reverse=True)))

    def mask_config(self, resolved: Mapping[str, Any], unresolved: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the config with the secret keys masked, and the values that interpolate them.

        A value that merely equals a secret is kept, since a run's identity must not depend on a secret.
        """
        leaves, templates = flatten(resolved), flatten(unresolved)
        drawn = {key for key, value in leaves.items() if self._is_from_a_secret_variable(templates.get(key), value)}
        tainted = {
            key
            for key in leaves
            if any(source in drawn or self._taints(source, leaves) for source in sources(templates, key))
        }

        def mask(key: str, value: Any) -> Any:
            if self._hides(key, value) or key in drawn:
                return MASK
            return templates.get(key, MASK) if key in tainted else self._mask_inside(key, value)

        masked = change_leaves(resolved, mask)
        if tainted:  # resolve these again, now that the secrets which they draw on are masked
            again = OmegaConf.create(masked)
            masked = change_leaves(
                masked, lambda key, value: self._mask_inside(key, _resolved(again, key)) if key in tainted else value
            )
        return masked

    def mask_command(self, arguments: Iterable[str]) -> list[str]:
        masked, value_follows = [], False
        for argument in arguments:
            option = _OPTION.fullmatch(argument)
            secret = option if option and self._hides(option[2], argument) else None
            if value_follows:
                masked.append(MASK)
            else:
                masked.append(f"{secret[1]}{secret[2]}={MASK}" if secret and secret[3] else self.scrub(argument))
            value_follows = bool(secret and secret[1] == "--" and not secret[3])
        return masked

    def scrub(self, text: str) -> str:
        """Mask all known secrets in a log line or a message: the config's, the environment's and the command's."""
        return _masked(text, (*self.values, *_learned, *self._of_the_process()))

    def mask_value(self, text: str) -> str:
        """Mask only the secrets that cannot match by chance.

        It is for text that the program reads again, where masking a false match would change a result.
        """
        return _masked(text, (*self._unmistakable, *_learned))

    def learn(self, texts: Iterable[str]) -> None:
        """Add secrets that training has met, except short ones and plain words, which may match by chance."""
        for text in texts:
            if _MAY_BE_LEARNED.fullmatch(text) and text not in _learned:
                _learned.append(text)

    def is_credential(self, text: str) -> bool:
        """Tell by a text's value alone whether it holds a secret: a known one, or one in a well-known form."""
        if forms.TOKEN.search(text) or self.mask_value(text) != text:
            return True
        return bool(_MAY_BE_A_PASSWORD.fullmatch(text)) and text in os.environ.values()

    def is_a_word(self, text: str) -> bool:
        """Tell whether a text is a plain word in lower case, such as the name of a phase, and no known secret."""
        return bool(re.fullmatch("[a-z_]{0,24}", text)) and self.scrub(text) == text

    def hides_attribute(self, name: str, *, is_text: bool) -> bool:
        """Tell whether an object's attribute or a dict's key of this name is taken to hold a secret."""
        return _hides_attribute(self.named, name.lstrip("_"), is_text)

    @cached_property
    def _unmistakable(self) -> tuple[str, ...]:
        return self.values + tuple(filter(_RANDOM.fullmatch, self._of_the_process()))

    def _of_the_process(self) -> tuple[str, ...]:
        """Return the secrets in the environment and the command.

        A script may set variables late, so it looks each time.
        """
        return _in_process(self.named, tuple(os.environ.items()), tuple(sys.argv[1:]))

    def _hides(self, key: str, value: Any) -> bool:
        if value is None or isinstance(value, bool) or (isinstance(value, str | dict) and not value):
            return False
        # A bare `token` is a secret to Hugging Face, but as a number it is one from a vocabulary.
        is_token = key.rpartition(".")[2].lower() == "token" and isinstance(value, str)
        return is_under(key, self.named) or is_token or self._has_secret_name(key)

    def _has_secret_name(self, key: str) -> bool:
        return not is_under(key, ["run.secrets"]) and any(map(forms.is_secret_section, key.split(".")))

    def _taints(self, source: str, leaves: Mapping[str, Any]) -> bool:
        """Tell whether interpolating the key ``source`` brings in a secret.

        A key that is not in ``leaves``, such as one inside a list, is taken to hold text.
        """
        return self._hides(source, leaves.get(source, "text"))

    def _is_from_a_secret_variable(self, template: Any, value: Any) -> bool:
        names = _VARIABLE.findall(template) if isinstance(template, str) and isinstance(value, str) else []
        return any(forms.is_secret_name(name) for name in names)

    def _mask_inside(self, key: str, value: Any) -> Any:
        if isinstance(value, str):
            return mask_uri(value)
        if not isinstance(value, dict | list | tuple):
            return value
        masked = [MASK if self._hides(*part) else self._mask_inside(*part) for part in _parts(key, value)]
        if isinstance(value, dict):
            return dict(zip(value, masked, strict=True))
        return tuple(masked) if isinstance(value, tuple) else masked

    def _found_in(self, key: str, value: Any, hidden: bool = False) -> Iterator[str]:
        if isinstance(value, dict | list | tuple):
            hidden = hidden or self._hides(key, value)
            for part in _parts(key, value):
                yield from self._found_in(*part, hidden)
            return
        if self._hides(key, value) or (hidden and value is not None and not isinstance(value, bool)):
            yield str(value)
        if isinstance(value, str):
            yield from forms.secrets_in(value)


def variables_behind(keys: Iterable[str], templates: Mapping[str, Any]) -> list[str]:
    """Name the environment variables that these keys of a flat config draw on, except those that hold secrets."""
    texts = (str(templates.get(source)) for key in keys for source in (key, *sources(templates, key)))
    names = {name for text in texts for name in _VARIABLE.findall(text) if not forms.is_secret_name(name)}
    return sorted(name for name in names if not any(forms.secrets_in_variable(name, os.environ.get(name, ""))))


@lru_cache(maxsize=4)
def _in_process(named: tuple[str, ...], variables: tuple[Any, ...], arguments: tuple[str, ...]) -> tuple[str, ...]:
    options = (option for argument in arguments if (option := _OPTION.fullmatch(argument)) and option[3])
    command = {option[2]: option[3][1:].strip("'\"") for option in options if "${" not in option[3]}
    found = Secrets.find(command | {"arguments": list(arguments)}, named).values
    return found + tuple(secret for variable in variables for secret in forms.secrets_in_variable(*variable))


@lru_cache(maxsize=1 << 14)  # a walk asks for every attribute
def _hides_attribute(named: tuple[str, ...], name: str, is_text: bool) -> bool:
    return any(key.rpartition(".")[2] == name for key in named) or Secrets(named)._hides(name, "text" if is_text else 1)


def _masked(text: str, secrets: tuple[str, ...]) -> str:
    for spelling in _spellings(secrets):
        text = text.replace(spelling, MASK)
    return mask_uri(text)


@lru_cache(maxsize=16)
def _spellings(secrets: tuple[str, ...]) -> list[str]:
    """Return each secret, plain and escaped up to twice, longest first. A message that quotes one may be quoted too."""
    found = {value for value in secrets if len(value) >= _SHORTEST_SCRUBBED}
    for _ in range(2):
        found |= {spelling for value in found for spelling in _escaped(value)}
    return sorted((text for text in found if len(text) >= _SHORTEST_SCRUBBED), key=len, reverse=True)


def _parts(key: str, value: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Yield a container's items with their dotted keys. In ``[--password, x]``, ``x`` takes the option's name."""
    if isinstance(value, dict):
        yield from ((f"{key}.{name}", item) for name, item in value.items())
        return
    option = None
    for index, item in enumerate(value):
        is_option = isinstance(item, str) and item.startswith("--")
        yield f"{key}.{option if option and not is_option else index}", item
        option = item[2:] if is_option and "=" not in item else None


def _escaped(value: str) -> Iterator[str]:
    """Yield a value as Python, JSON, YAML, a shell and a URI would each write it."""
    data = value.encode(errors="backslashreplace")
    yield from (repr(value)[1:-1], repr(f'"{value}')[2:-1], ascii(value)[1:-1], repr(data)[2:-1])
    yield from (json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1])
    yield from (value.replace("'", "''"), value.replace("'", "'\"'\"'"), value.strip())
    yield from (quote(data), quote(data, safe=""), quote_plus(data), unquote(value))


def _resolved(config: DictConfig, key: str) -> Any:
    value = OmegaConf.select(config, key, default=MASK, throw_on_resolution_failure=False)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
