"""Scripts are stopped anywhere, edited and launched again: a harmless edit ends exact, and no other trains."""

import random
import shutil
from pathlib import Path

import pytest

from tests.helpers.harness import Lab, environments_for

HEAD = """
import argparse, os, torch, expmgr
from torch.utils.data import DataLoader
from tests.helpers.trouble import reached
parser = argparse.ArgumentParser()
parser.add_argument("--power", type=int, default=2)
parser.add_argument("--log-every", default=1)
args = parser.parse_args()
manager = expmgr.ExperimentManager(
    "t", ignore=["--log-every"], mlflow={"enabled": False}, checkpoint={"every_steps": 3, "background": False}
)
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
train, val = DataLoader(torch.randn(16, 4), 4, shuffle=True), DataLoader(torch.randn(8, 4), 4)

def loss_of(x):
    return ((net(x) - float(os.environ.get("TARGET", 1))).abs() ** args.power).mean()
#SET-UP
"""
RESULT = """
print("RESULT", manager.run.id, sum(weights.double().sum().item() for weights in net.parameters()))
"""
LOOP = """
optimizer = torch.optim.Adam(net.parameters(), 0.01)
with manager.loop(model=net, optimizer=optimizer) as loop:
    for epoch in loop.epochs(4):
        for x in loop.steps(train):
            reached("step", loop.global_step)
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step()
        with torch.no_grad():
            reached("val", loop.global_step)
            loop.log(val=sum(loss_of(x) for x in loop.batches(val)))
    print("after the epochs", loop.global_step)
"""
LIGHTNING = """
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, x):
        reached("step", self.global_step)
        return loss_of(x)

    def validation_step(self, x):
        reached("val", self.global_step)
        self.log("val", loss_of(x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

manager.fit(manager.trainer(max_epochs=4, accelerator="cpu"), Module(), train, val)
"""
SCRIPTS = {"loop": HEAD + LOOP + RESULT, "lightning": HEAD + LIGHTNING + RESULT}
# By the first step of an epoch: the trouble, and the status that it ends the launch with.
STOPS = {
    "mid-epoch": lambda first: (f"step:{first + 1}=SIGTERM", 75),
    "last batch": lambda first: (f"step:{first + 3}=SIGTERM", 75),
    "validation": lambda first: (f"val:{first + 4}=SIGTERM", 75),
    "crash": lambda first: (f"step:{first + 3}=raise", 1),
    "kill": lambda first: (f"step:{first + 2}=SIGKILL", -9),
}
HARMLESS = [
    {"edit": ("#SET-UP", "# a comment\nprint('starting', args)")},
    {"edit": ("#SET-UP", "unused = 3")},
    {"edit": ('reached("step"', '_ = 0; reached("step"')},
    {"edit": ("shuffle=True", "shuffle=True, pin_memory=False")},
    {"arguments": ["--power=2"]},
]
HARMFUL = [
    {"edit": ("(net(x) -", "(net(x) +")},
    {"edit": ("Dropout(0.1)", "Dropout(0.4)")},
    {"edit": ("0.01)", "0.02)")},
    {"edit": ("randn(8, 4)", "rand(8, 4)")},
    {"arguments": ["--power", "3"]},
]


def launch(lab, source, *, edit=("", ""), arguments=(), expect=0, **options):
    assert edit[0] in source
    (lab.folder / "train.py").write_text(source.replace(*edit))
    return lab.python("train.py", *arguments, **options).wait(expect).output


def result(output):
    return output.rpartition("RESULT")[2].split()


def files_in(folder, pattern="*"):
    return {path: path.read_bytes() for path in Path(folder).rglob(pattern) if path.is_file()}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    results = {}

    def result_of(front_end):
        if front_end not in results:
            with Lab(tmp_path_factory.mktemp("calm")) as lab:
                results[front_end] = result(launch(lab, SCRIPTS[front_end]))
        return results[front_end]

    return result_of


@pytest.mark.slow
@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("front_end", SCRIPTS)
def test_every_stop_against_edits(lab, calm, front_end, stop):
    source, chance = SCRIPTS[front_end], random.Random(f"{front_end} {stop}")
    trouble, status = STOPS[stop](chance.choice([4, 8]))
    launch(lab, source, trouble=trouble, expect=status)
    saved = files_in(lab.folder, "state.ckpt")
    for harmful in chance.sample(HARMFUL, 2):
        assert "would not be the same run" in launch(lab, source, expect=1, **harmful)
    assert files_in(lab.folder, "state.ckpt") == saved
    assert result(launch(lab, source, **chance.choice(HARMLESS))) == calm(front_end)


@pytest.mark.parametrize("step", [1, 7])
def test_a_fixed_crash_goes_back_to_a_proof_and_is_recorded(lab, calm, step):
    broken = SCRIPTS["loop"].replace('reached("step", loop.global_step)', f"assert loop.global_step != {step}")
    launch(lab, broken, expect=1)
    output = launch(lab, SCRIPTS["loop"])
    assert result(output) == calm("loop") and "has no proof that could show the change to be harmless" in output
    fixed = lab.run().attempts[-1]
    assert (fixed.first_step, fixed.proof) == (step - 1, "exact")
    assert fixed.edits == ["the code of the script has changed"]


def test_without_a_proof_only_the_same_launch_goes_on(lab, calm):
    launch(lab, SCRIPTS["loop"], trouble="step:5=SIGTERM", expect=75)
    next(lab.folder.rglob("proofs.json")).unlink()
    assert "no checkpoint has a proof" in launch(lab, SCRIPTS["loop"], expect=1, **HARMLESS[1])
    assert result(launch(lab, SCRIPTS["loop"], arguments=["--log-every", "5"], **HARMLESS[0])) == calm("loop")


@pytest.mark.slow
@pytest.mark.parametrize("front_end", SCRIPTS)
def test_a_finished_run_goes_only_to_the_launch_with_its_first_step(lab, calm, front_end):
    source = SCRIPTS[front_end].replace('manager.trainer(max_epochs=4, accelerator="cpu")', "t")
    writes = 'out = manager.path\nos.makedirs(out, exist_ok=True)\nopen(f"{out}/early", "w").write(str(os.getpid()))\n'
    made = 't = manager.trainer(max_epochs=4, accelerator="cpu")\n' * (front_end == "lightning")
    source = source.replace("#SET-UP", made + writes) + 'torch.save(net.state_dict(), f"{out}/late")'
    assert result(launch(lab, source)) == calm(front_end)
    first = lab.run()
    before = files_in(first.path)

    other = {"env": {"TARGET": "2"}}
    assert "its first step gives another result" in launch(lab, source, trouble="step:5=SIGTERM", expect=75, **other)
    beside = result(launch(lab, source, **other))
    assert files_in(first.path) == before
    assert {"early", "late"} <= {path.name for path in Path(first.path).with_name(beside[0]).iterdir()}
    assert [result(launch(lab, source, **each)) for each in (other, {})] == [beside, calm(front_end)]
    assert sorted(len(run.attempts) for run in lab.runs()) == [1, 2]
    shutil.rmtree(lab.folder / "runs")
    assert result(launch(lab, source, **other))[1] == beside[1]


def test_the_rest_of_the_block_runs_on_a_finished_run(lab):
    outputs = [launch(lab, SCRIPTS["loop"] + "import sys; print(sys.exception(), epoch)") for _ in range(2)]
    assert "Repeating its first step" in outputs[1] and "after the epochs 16" in outputs[1]
    assert result(outputs[0]) == result(outputs[1]) and len(lab.run().attempts) == 1


def test_a_later_stage_resumes_in_its_own_run(lab):
    staged = HEAD + "def stage():" + LOOP.replace("\n", "\n    ") + "\nstage()\nstage()" + RESULT
    expected = result(launch(lab, staged))
    shutil.rmtree(lab.folder / "runs")
    stops_later = staged.replace("stage()\nstage()", "stage()\nos.environ['TROUBLE'] = os.environ['LATER']\nstage()")
    launch(lab, stops_later, env={"LATER": "step:5=SIGTERM"}, expect=75)
    assert result(launch(lab, stops_later, env={"LATER": ""}))[1] == expected[1]
    assert sorted((len(run.attempts), run.step) for run in lab.runs()) == [(1, 16), (2, 16)]


def test_an_edited_count_extends_a_run_under_its_id_and_no_other_edit_does(lab):
    source = SCRIPTS["loop"].replace('"t", ', '"t", id="mine", ')
    launch(lab, source)
    assert "is not the same" in launch(lab, source, expect=1, **HARMFUL[0])
    launch(lab, source, edit=("epochs(4)", "epochs(5)"))
    assert lab.run().step == 20


def test_a_model_that_is_built_before_any_seed_finds_its_finished_run(lab):
    source = SCRIPTS["loop"].replace("args = ", "torch.seed(); early = torch.nn.Linear(4, 8)\nargs = ")
    outputs = [launch(lab, source, edit=("Sequential(torch.nn.Linear(4, 8)", "Sequential(early")) for _ in range(2)]
    assert result(outputs[0]) == result(outputs[1]) and "before it sets a seed" in outputs[1]


@pytest.mark.slow
def test_ranks_repeat_the_first_step_together(lab):
    source = SCRIPTS["loop"].replace("#SET-UP", "torch.distributed.init_process_group('gloo')")
    source = source.replace("optimizer = ", "net = torch.nn.parallel.DistributedDataParallel(net)\noptimizer = ")
    (lab.folder / "train.py").write_text(source)

    def together(*targets):
        places = [place | {"TARGET": target} for place, target in zip(environments_for(2), targets, strict=True)]
        return [result(each.wait(0).output)[:2] for each in [lab.python("train.py", env=place) for place in places]]

    first = together("1", "1")
    assert together("1", "1") == first and len(lab.run().attempts) == 1
    assert together("1", "2")[0][0].startswith(f"{first[0][0]}-")
