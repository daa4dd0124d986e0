"""Makes a job that its scheduler has restarted run the files that it last trained with."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from expmgr.pins import jobs
from expmgr.pins.command import Command

if TYPE_CHECKING:  # any other launch should not wait for these imports
    from expmgr.pins.overlay import Overlay
    from expmgr.pins.store import Pin, Store

# The pin in effect, for the other ranks and the loaders' workers.
VARIABLE = "EXPMGR_PIN"
RESUMING = "EXPMGR_RESUMING"
_RUNNER = "import expmgr.pins.startup as startup; startup.run_program()"

command: Command | None = None  # this process's, as it was given
pin: "Pin | None" = None
overlay: "Overlay | None" = None
changed: list[str] = []  # the pin's files that differ in the checkout


def start() -> None:
    """Make this process read its job's stored code (pin), if it has one.

    If an edited file may have run already, the process is replaced by a new one that runs the stored code.
    """
    global command
    with suppress(OSError):  # the working folder may be gone
        command = Command.parse(sys.orig_argv[1:], _first_folder())
    inherited, _, job = os.environ.pop(VARIABLE, "").partition(" ")
    inherited = inherited if job == os.environ.get("SLURM_JOB_ID", "") else ""  # a job that this one has submitted
    if not (inherited or (command and jobs.current(restarted=True))):
        return
    from expmgr.pins.store import Store

    store = Store()
    try:
        if not (digest := inherited or (command and jobs.last_pin(store, command))):
            return
        _put_in_effect(store, digest)
    except OSError as error:
        if inherited:  # the ranks and workers of one launch must not run different code
            _refuse(f"the stored code in {store.folder} cannot be read: {error}. Launch it by hand.")
        _say(f"The job's stored code cannot be read, so it runs the checkout: {error}.")
        return
    if changed and not inherited:
        _say(f"{describe_changes(changed)}, so this job runs the code and config that it last trained with.")
    loaded = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    stale = [path for path in changed if path in loaded or (command and path in command.target)]
    if command and (stale or (changed and not inherited)):
        run_pinned(sys.executable, command)
    if stale:
        _refuse(
            f"{stale[0]} has changed, and was imported before expmgr could switch to the run's stored code. "
            "Install expmgr with pip, so that it is first to load."
        )


def hand_down(digest: str) -> None:
    """Set an environment variable that makes this process's children in the same job run this stored code."""
    os.environ[VARIABLE] = f"{digest} {os.environ.get('SLURM_JOB_ID', '')}"


def as_given(words: list[str]) -> list[str]:
    """Return what follows ``python`` in another process's command, as it was before any ``run_pinned``."""
    return words[words.index(_RUNNER) + 1 :] if _RUNNER in words else words


def changed_files(store: "Store", stored: "Pin") -> list[str]:
    """Check a pin's files in the store, and return the paths of those that differ in the checkout."""

    def differs(path: str, content: bytes) -> bool:
        with suppress(OSError), open(os.open(path, os.O_RDONLY), "rb") as file:  # by descriptor, past any overlay
            return file.read() != content
        return True

    return [path for path, digest in stored.files.items() if differs(path, store.read(digest))]


def describe_changes(paths: list[str]) -> str:
    names = list(dict.fromkeys(os.path.relpath(os.path.realpath(path)) for path in paths))
    return f"The checkout differs in {', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''}"


def run_pinned(python: str, given: Command) -> NoReturn:
    """Replace this process by the command, through ``run_program``. Python itself would bypass the overlay."""
    sys.stdout.flush()
    os.chdir(given.folder)
    os.execv(python, [python, *given.options, "-c", _RUNNER, *given.words])


def run_program() -> None:
    """Run the script or the module in ``sys.argv`` as Python would."""
    import pkgutil
    import runpy
    from importlib.machinery import SourceFileLoader

    global command
    sys.orig_argv[1:] = sys.argv[1:]
    command = Command.parse(sys.argv[1:], os.getcwd())
    assert command
    program, is_a_module = command.program[-1], command.program[0] == "-m"
    script = os.path.join(command.folder, program)
    if not sys.flags.safe_path:
        sys.path[0] = command.folder if is_a_module else os.path.dirname(os.path.realpath(script))
    sys.argv[:] = [program, *command.arguments]
    main = vars(sys.modules["__main__"])
    del main["startup"]
    # The public functions of runpy take `__main__` away when the program ends, before its threads and exit handlers.
    if is_a_module:
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(script):  # a folder or an archive with a __main__.py
        sys.path[: not sys.flags.safe_path] = [script]
        runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
    else:
        main.update(__file__=script, __cached__=None, __loader__=SourceFileLoader("__main__", script))
        with open(script, "rb") as file:
            code = compile(file.read(), script, "exec")
        exec(code, main)


def _first_folder() -> str:
    """Return the folder in which Python was started. A script may have left it before it imports expmgr."""
    file, typed = getattr(sys.modules.get("__main__"), "__file__", None), Command.parse(sys.orig_argv[1:], "")
    if file and typed and file.endswith(ending := os.sep + typed.program[0]):
        return str(file.removesuffix(ending) or os.sep)
    if "hydra.main" not in sys.modules:
        return os.getcwd()
    from expmgr.config.hydra_job import launch_folder

    return str(launch_folder())


def _put_in_effect(store: "Store", digest: str) -> None:
    from expmgr.pins.overlay import Overlay

    global pin, overlay, changed
    changed = changed_files(store, stored := store.load(digest))
    overlay = Overlay({path: str(store.objects / each) for path, each in stored.files.items()})
    overlay.install()
    pin = stored
    hand_down(digest)


def _refuse(problem: str) -> NoReturn:
    """Print an error and exit, since Python would report an exception during its start as a fault of its own."""
    print(f"expmgr: error: {problem}", file=sys.stderr, flush=True)
    os._exit(1)


def _say(message: str) -> None:
    from expmgr.console import printable

    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print(f"expmgr: {printable(message)}", file=sys.stderr, flush=True)
