"""Recognizes secrets: by the names of the keys that hold one, and by where one stands in a text."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

MASK = "***"

_NAME = re.compile(
    r"((^|[_-])(secret|credentials?|authorization|(api|access|secret|private|account|wandb)[_-]?key"
    r"|(hf|hub|huggingface|auth|access|api|bearer|session|refresh|sas|github|gitlab|slack|wandb|tracking)[_-]?token)"
    r"|(password|passwd|passphrase|clientsecret|(^|_)(db|smtp|user|admin)_(pass|pwd)"
    r"|(^|_)(oauth|jwt|bot|secret|security|private|personal|deploy|vault|mlflow|databricks|neptune|comet)_?token)_?\d*)$",
    re.IGNORECASE,
)
_SECTION = re.compile(r"(^|[_-])(credentials?|secrets|passwords|api_keys)$", re.IGNORECASE)
# Before the @, or in the query.
_URI_PASSWORD = re.compile(
    r"(://[^\s/:@]*:)([^\s/]+)(?=@)|([?&](?:[\w-]*(?:password|secret|token|signature|api_?key)|pwd|sig)=)([^\s&#'\"]+)",
    re.IGNORECASE,
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[ -]")
# Elsewhere the part before an @ is no login: abfss://container@account, hf://model@revision.
_LOGIN_SCHEME = r"\b(?:https?|wss?|grpcs?|ftps?|rediss?|nats|amqps?|mqtts?|mongodb(?:\+srv)?|postgres(?:ql)?|mysql)://"
_TOKEN_AS_USER = re.compile(rf"{_LOGIN_SCHEME}([^\s/:@?#'\"]+)(?::|:x-oauth-basic)?@", re.IGNORECASE)
# Digits before the first slash are a port, as in http://host:8080/model@v2.
_PASSWORD_WITH_SLASH = re.compile(r"(?<!file)://[^\s/:@\[]*:(?!\d{1,5}/)([^\s/@]{0,256}/[^\s@]{0,256})@")
# A name that is given a value: as in a command or a call, as a quoted key, or as a bare key of an inline dict.
_NAMED = re.compile(
    r"""(?<![\w-])([\w-]+)=|["']([\w.-]+)\\*["'] *: *|[{,] *([\w.-]+) *: *""",
)
_QUOTE = re.compile(r"""b?(\\*["'])""")
_BARE_VALUE = {"=": re.compile(r"""[^\s;&,'"$][^\s;&'"]*"""), ":": re.compile(r"""[^\s,}\]$][^,}\]\n]*""")}
_PIECE = re.compile(r"""[][{}]|"(?:[^"\\\n]|\\.){0,16384}"|'(?:[^'\\\n]|\\.){0,16384}'""")
_LEAF = re.compile(r"""[^\s\[\]{},:'"\\]{8,}+(?!\\*["']? *:)""")
_NO_VALUE = re.compile(r"(\.\.\.|None|null|[Tt]rue|[Ff]alse|\[\]|\{\})[),]*|")
# A variable's name need only suggest a secret, since its value is masked in messages and never in settings.
_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|KEY|PASS|PAT|AUTH)S?(_?\d*|_STRING)$", re.IGNORECASE)
_WORDS = re.compile(r"[a-z._/-]+")  # as in SORT_KEY=val_loss
# The prefixes that services give their tokens, a JSON web token, and the value of an Authorization header.
TOKEN = re.compile(r"\b(hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[abp]-|ya29\.|A[KS]IA|eyJ|Bearer )[\w.-]{12,}")
_HEADER = re.compile(r"\bauthorization: *(?:bearer|basic|token) +([^\s'\"]+)", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    """Tell whether a key's name, in snake_case, camelCase or kebab-case, says that it holds a secret."""
    return bool(_NAME.search(name) or _NAME.search(_WORD_BREAK.sub("_", name)))


@lru_cache(maxsize=4096)
def is_secret_section(name: str) -> bool:
    return bool(_SECTION.search(_WORD_BREAK.sub("_", name))) or is_secret_name(name)


def mask_uri(text: str) -> str:
    """Mask the secrets that their position in a text reveals: in a URI, a ``name=value`` pair or an HTTP header."""
    pieces, done = [], 0
    for start, end in sorted(_spans(text)):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def secrets_in(text: str) -> Iterator[str]:
    """Yield the secrets in a text, to mask elsewhere too. Short user names are left out, as many paths hold them."""
    names = {match[1] for match in _TOKEN_AS_USER.finditer(text) if re.fullmatch(r"[a-z._-]{1,15}\d{0,2}", match[1])}
    for found in (text[start:end] for start, end in _spans(text)):
        if found not in names:
            yield found
        if found.startswith(("[", "{")):  # a message may quote any one of its items
            yield from _LEAF.findall(found)


def secrets_in_variable(name: str, value: str) -> Iterator[str]:
    """Yield an environment variable's value if its name marks it as secret, and the secrets that show inside it."""
    is_secret = is_secret_section(name) or (
        _VARIABLE.search(name) and _may_be_a_key(value) and not _WORDS.fullmatch(value)
    )
    if is_secret and not (_NO_VALUE.fullmatch(value) or os.path.exists(value)):
        yield value
    yield from secrets_in(value)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for match in _URI_PASSWORD.finditer(text):
        yield match.span(2 if match[2] else 4)
    for form in (_TOKEN_AS_USER, _PASSWORD_WITH_SLASH, _HEADER):
        yield from (match.span(1) for match in form.finditer(text))
    end = 0
    for match in _NAMED.finditer(text):
        name = (match[1] or match[2] or match[3]).rpartition(".")[2].lstrip("-")
        is_token = name.lower() == "token"
        if match.start() >= end and (is_token or is_secret_section(name)):
            start, end = _value_at(text, match.end(), "=" if match[1] else ":")
            # A bare `token` is a secret to Hugging Face, but a number or a short word is one from a vocabulary.
            if not (_NO_VALUE.fullmatch(text, start, end) or (is_token and not _may_be_a_key(text[start:end]))):
                yield start, end


def _may_be_a_key(text: str) -> bool:
    return re.fullmatch(r"[\w.+/=~-]{8,}", text) is not None


def _value_at(text: str, start: int, sign: str) -> tuple[int, int]:
    """Return the span of the value that starts here: quoted, in brackets, or bare. One left open runs to the end."""
    if quote := _QUOTE.match(text, start):
        closing = re.compile(rf"(?<!\\)(?:\\\\)*+{re.escape(quote[1])}|$", re.MULTILINE).search(text, quote.end())
        assert closing
        return quote.end(), closing.end() - len(quote[1]) if closing[0] else closing.end()
    if text.startswith(("[", "{"), start):
        depth = 0
        for piece in _PIECE.finditer(text, start):
            depth += (piece[0] in "[{") - (piece[0] in "]}")
            if depth == 0:
                return start, piece.end()
        return start, len(text)
    bare = _BARE_VALUE[sign].match(text, start)
    return bare.span() if bare else (start, start)
