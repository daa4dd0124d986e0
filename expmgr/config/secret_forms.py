"""What a secret looks like: the names of keys that hold one, and the places in a text where one stands."""

import re
from collections.abc import Iterator
from functools import lru_cache

MASK = "***"

# Run ids are hashed from what the three FIRST_ patterns leave unmasked, so never change them. Add new forms below.
FIRST_NAME = re.compile(
    r"(^|[_-])(password|passwd|passphrase|secret|credentials?|authorization"
    r"|(api|access|secret|private|account|wandb)[_-]?key"
    r"|(hf|hub|huggingface|auth|access|api|bearer|session|refresh|sas|github|gitlab|slack|wandb|tracking)[_-]?token)$",
    re.IGNORECASE,
)
FIRST_SECTION = re.compile(r"(^|[_-])(credentials?|secrets|passwords|api_keys)$", re.IGNORECASE)
# Before the @, or in the query.
FIRST_URI_PASSWORD = re.compile(
    r"(://[^\s/:@]*:)([^\s/]+)(?=@)|([?&](?:[\w-]*(?:password|secret|token|signature|api_?key)|pwd|sig)=)([^\s&#'\"]+)",
    re.IGNORECASE,
)

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[ -]")
_LATER_NAME = re.compile(
    r"(password|passwd|passphrase|clientsecret|(^|_)(db|smtp|user|admin)_(pass|pwd)"
    r"|(^|_)(oauth|jwt|bot|secret|security|private|personal|deploy|vault|mlflow|databricks|neptune|comet)_?token)_?\d*$",
    re.IGNORECASE,
)
# Elsewhere the part before an @ is no login: abfss://container@account, hf://model@revision.
_LOGIN_SCHEME = r"\b(?:https?|wss?|grpcs?|ftps?|rediss?|nats|amqps?|mqtts?|mongodb(?:\+srv)?|postgres(?:ql)?|mysql)://"
_TOKEN_AS_USER = re.compile(rf"{_LOGIN_SCHEME}([^\s/:@?#'\"]+)(?::|:x-oauth-basic)?@", re.IGNORECASE)
# Digits before the first slash are a port, as in http://host:8080/model@v2.
_PASSWORD_WITH_SLASH = re.compile(r"(?<!file)://[^\s/:@\[]*:(?!\d{1,5}/)([^\s/@]{0,256}/[^\s@]{0,256})@")
# As in a connection string, a list of variables or a command.
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=(?=([^\s;&,'\"$][^\s;&'\"]{0,4096}))")
_HEADER = re.compile(r"\bauthorization: *(?:bearer|basic|token) +([^\s'\"]+)", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    """Whether a key's name, in snake_case, camelCase or kebab-case, says that it holds a secret."""
    words = _WORD_BREAK.sub("_", name)
    return bool(FIRST_NAME.search(name) or FIRST_NAME.search(words) or _LATER_NAME.search(words))


@lru_cache(maxsize=4096)
def is_secret_section(name: str) -> bool:
    return bool(FIRST_SECTION.search(_WORD_BREAK.sub("_", name))) or is_secret_name(name)


def mask_uri(text: str) -> str:
    """Mask the secrets that show by their place in a text: in a URI, a ``name=value`` pair or an HTTP header."""
    pieces, done = [], 0
    for start, end in sorted(_spans(text)):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def secrets_in(text: str) -> Iterator[str]:
    """The secrets in a text, to be masked elsewhere too. Short user names are left out: they occur in many paths."""
    names = {match[1] for match in _TOKEN_AS_USER.finditer(text) if re.fullmatch(r"[a-z._-]{1,15}\d{0,2}", match[1])}
    return (text[start:end] for start, end in _spans(text) if text[start:end] not in names)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for match in FIRST_URI_PASSWORD.finditer(text):
        yield match.span(2 if match[2] else 4)
    for form in (_TOKEN_AS_USER, _PASSWORD_WITH_SLASH, _HEADER):
        yield from (match.span(1) for match in form.finditer(text))
    for match in _ASSIGNMENT.finditer(text):
        if is_secret_name(match[1]) and match[2] not in ("...", "None", "null", "True", "true", "False", "false"):
            yield match.span(2)
