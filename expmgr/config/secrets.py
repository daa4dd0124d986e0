"""Secrets become a constant before anything is hashed or written."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from expmgr.config.tree import change_leaves, flatten, is_under, sources

MASK = "***"

_SECRET_NAME = re.compile(
    r"(^|[_-])(password|passwd|passphrase|secret|credentials?|authorization"
    r"|(api|access|secret|private|account|wandb)[_-]?key"
    r"|(hf|hub|huggingface|auth|access|api|bearer|session|refresh|sas|github|gitlab|slack|wandb|tracking)[_-]?token)$",
    re.IGNORECASE,
)
_SECRET_SECTION = re.compile(r"(^|[_-])(credentials?|secrets|passwords|api_keys)$", re.IGNORECASE)
# Before the @, or in the query.
_URI_PASSWORD = re.compile(
    r"(://[^\s/:@]*:)([^\s/]+)(?=@)|([?&](?:[\w-]*(?:password|secret|token|signature|api_?key)|pwd|sig)=)([^\s&#'\"]+)",
    re.IGNORECASE,
)
_OPTION = re.compile(r"([+~-]*)([\w.-]+)(=.*)?", re.DOTALL)
# Replacing a shorter value wherever it occurs would garble text, and so give the value away.
_SHORTEST_SCRUBBED = 4


def mask_uri(text: str) -> str:
    return _URI_PASSWORD.sub(rf"\1\3{MASK}", text)


@dataclass(frozen=True)
class Secrets:
    """The secrets of one config."""

    named: tuple[str, ...] = ()
    values: tuple[str, ...] = ()

    @classmethod
    def find(cls, resolved: Mapping[str, Any], named: Iterable[str]) -> "Secrets":
        rule = cls(tuple(named))
        values: set[str] = set()
        for key, value in flatten(resolved).items():
            if rule._hides(key, value):
                values.update(map(str, value) if isinstance(value, list) else [str(value)])
            values.update(match[2] or match[4] for match in _URI_PASSWORD.finditer(str(value)))
        return cls(rule.named, tuple(sorted(values, key=len, reverse=True)))

    def mask_config(self, resolved: Mapping[str, Any], unresolved: Mapping[str, Any]) -> dict[str, Any]:
        """Mask by key and by interpolation, never by chance resemblance: an id must not depend on a secret."""
        leaves, templates = flatten(resolved), flatten(unresolved)
        tainted = {key for key in leaves if any(self._hides(s, leaves.get(s)) for s in sources(templates, key))}

        def mask(key: str, value: Any) -> Any:
            if self._hides(key, value):
                return MASK
            return templates.get(key, MASK) if key in tainted else _mask_uris(value)

        masked = change_leaves(resolved, mask)
        if tainted:  # resolve these again, now that the secrets which they draw on are masked
            again = OmegaConf.create(masked)
            masked = change_leaves(masked, lambda key, value: _resolved(again, key) if key in tainted else value)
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
        """For free text, such as a log line or an exception's message."""
        for value in self.values:
            if len(value) >= _SHORTEST_SCRUBBED:
                text = text.replace(value, MASK)
        return mask_uri(text)

    def hides_attribute(self, name: str, *, is_text: bool) -> bool:
        """Whether an object's attribute or a dict's key of this name is taken to hold a secret."""
        by_config = any(key.rpartition(".")[2] == name.lstrip("_") for key in self.named)
        return (
            by_config or bool(_SECRET_SECTION.search(name)) or self._hides(name.lstrip("_"), "text" if is_text else 1)
        )

    def _hides(self, key: str, value: Any) -> bool:
        if value is None or isinstance(value, bool) or (isinstance(value, str | dict) and not value):
            return False
        *sections, name = key.split(".")
        # A bare `token` is a secret to Hugging Face, but as a number it is one from a vocabulary.
        by_name = _SECRET_NAME.search(name) or (name.lower() == "token" and isinstance(value, str))
        return is_under(key, self.named) or bool(by_name) or any(map(_SECRET_SECTION.search, sections))


def _mask_uris(value: Any) -> Any:
    if isinstance(value, list):
        return [_mask_uris(item) for item in value]
    return mask_uri(value) if isinstance(value, str) else value


def _resolved(config: DictConfig, key: str) -> Any:
    value = OmegaConf.select(config, key, default=MASK, throw_on_resolution_failure=False)
    return _mask_uris(OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
