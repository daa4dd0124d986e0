"""What the user's code has that its last commit lacks, kept so that an attempt's code can be had again."""

import difflib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from expmgr.config.secrets import MASK, Secrets
from expmgr.runs.code import file_of
from expmgr.runs.records import attempt_folder
from expmgr.storage import Storage

DIFF_FILE = "code.diff"

_MOST_BYTES = 1 << 20
_SECONDS = 5
# Data and outputs, which would crowd the code out, and files that hold nothing but secrets.
_LEFT_OUT = ("*.ipynb", "*.csv", "*.jsonl", "*.log", "*.lock", "*.env", "*.env.*", "*.pem", "*.key", "*.netrc")
# A name, and a value that it is given: by =, by :, as the next argument, or on a command line.
_NAME = r"""(?<![\w-])([\w-]{1,100})"""
_QUOTED = r"""["']{3}.{0,4096}?["']{3}|"[^"\n]+"|'[^'\n]+'"""
_SETTINGS = (
    re.compile(rf"""{_NAME}["']?\]?(?: *: *\w+ *=| *[:=]) *(?:\(\n. *)?(?=({_QUOTED}|[^\s"'][^\n]{{0,4096}}))""", re.S),
    re.compile(rf"""{_NAME}["'], *(?:default=)?(?=({_QUOTED}))""", re.S),
    re.compile(rf"""(?=--){_NAME} +(?=(\S+))"""),
)
# Whatever they are called: any text that is passed to a login, and the tokens of some well-known services.
_LOGIN = re.compile(r"""(?<=login\()[^)"']{0,100}["'][^)]{0,1000}""")
_TOKEN = re.compile(r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|dapi|AKIA|ASIA)(?=[\w-]*[A-Z0-9])[\w-]{16,}")


def keep_uncommitted_changes(run: Storage, attempt: int, secrets: Secrets, modules: Iterable[str]) -> None:
    """``modules`` are those that the run is built from. Any of them that git does not track yet is kept whole."""
    with suppress(OSError, subprocess.SubprocessError):  # it is only a help to readers
        top = Path(_git("rev-parse", "--show-toplevel").rstrip("\n"))
        excluded = [f":(top,exclude){pattern}" for pattern in _LEFT_OUT]
        diff = _git("diff", "--no-color", "--no-ext-diff", "--no-textconv", "HEAD", "--", ":/", *excluded)
        files = [path for name in modules if (file := file_of(name)) and (path := file.resolve()).is_relative_to(top)]
        listed = ("-C", str(top), "--literal-pathspecs", "ls-files", "-z", "--others", "--exclude-standard", "--")
        for name in _git(*listed, *map(str, files)).split("\0")[:-1] if files else ():
            lines = [f"{line}\n" for line in (top / name).read_text("utf-8", "replace").splitlines()]
            diff += f"diff --git a/{name} b/{name}\nnew file mode 100644\n"
            diff += "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}"))
        if len(diff) > _MOST_BYTES:  # at a line's end, since half a secret would not be masked
            diff = diff[:_MOST_BYTES].rpartition("\n")[0] + "\n[The rest is left out: the diff is over 1 MiB.]\n"
        if diff:
            run.write(f"{attempt_folder(attempt)}/{DIFF_FILE}", _masked(diff, secrets).encode())


def read_diff(run: Storage, attempt: int) -> str:
    try:
        return run.read(f"{attempt_folder(attempt)}/{DIFF_FILE}").decode(errors="replace")
    except FileNotFoundError:
        return ""


def _git(*arguments: str) -> str:
    """No more of its output than can be kept."""
    with tempfile.TemporaryFile() as output:
        environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"}
        options = {"stdout": output, "stderr": subprocess.DEVNULL, "env": environment, "timeout": _SECONDS}
        subprocess.run(["git", *arguments], check=True, **options)  # type: ignore[call-overload]
        output.seek(0)
        return output.read(4 * _MOST_BYTES + 1).decode(errors="replace")


def _masked(diff: str, secrets: Secrets) -> str:
    """Beside the config's secrets, whatever the code or a YAML file assigns to a name that sounds like one."""
    for form in _SETTINGS:
        pieces, done = [], 0
        for match in form.finditer(diff):
            if match.start() >= done and secrets.hides_attribute(match[1].lstrip("-"), is_text=True):
                pieces += [diff[done : match.start(2)], MASK]
                done = match.end(2)
        diff = "".join([*pieces, diff[done:]])
    return secrets.scrub(_TOKEN.sub(MASK, _LOGIN.sub(MASK, diff)))
