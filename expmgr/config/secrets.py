"""Secrets become a constant before anything is hashed or written."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from expmgr.config.tree import flatten, is_under, sources

MASK = "***"

_SECRET_NAME = re.compile(
    r"(^|[_-])(password|passwd|passphrase|secret|credentials?|authorization"
    r"|(api|access|secret|private|account|wandb)[_-]?key"
    r"|(hf|hub|huggingface|auth|access|api|bearer|session|refresh|sas|github|gitlab|slack|wandb|tracking)[_-]?token)$"
    r"|^token$",
    re.IGNORECASE,
)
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

        def mask(key: str, value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: mask(f"{key}.{name}", item) for name, item in value.items()}
            if isinstance(value, list):
                return [mask(f"{key}.{index}" if isinstance(v, Mapping) else key, v) for index, v in enumerate(value)]
            if self._hides(key, value):
                return MASK
            if not isinstance(value, str):
                return value
            for source in sources(templates, key):
                if self._hides(source, leaves.get(source)):
                    value = value.replace(str(leaves[source]), MASK)
            return mask_uri(value)

        return {name: mask(name, value) for name, value in resolved.items()}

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

    def _hides(self, key: str, value: Any) -> bool:
        if value is None or isinstance(value, bool) or value == "":
            return False
        return is_under(key, self.named) or bool(_SECRET_NAME.search(key.rpartition(".")[2]))
