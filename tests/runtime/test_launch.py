"""The launch scripts, against stand-ins for gcloud and Slurm that run their commands here."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
AWKWARD = ["--config=mini_1shot", "--workdir=gs://b/a run", "--data=it's $(touch x) & `y`;*\\"]
SCRIPTS = {"tpu_pod.sh": ["--tpu=pod", "--zone=z"], "slurm.sh": ["--nodes=2", "--gpus-per-node=4"]}
POD = ["tpu_pod.sh", *SCRIPTS["tpu_pod.sh"]]
STAND_INS = {
    # Like gcloud after a dropped connection, it sends the command once for each word of $TRIES.
    "gcloud": """for try in ${TRIES:-1}; do
        for word; do case $word in --command=*) sh -c "${word#*=}"; status=$?;; esac; done
    done; exit $status""",
    "sbatch": """for word; do case $word in
        --cpus-per-task=*) export SLURM_CPUS_PER_TASK="${word#*=}";;
        --wrap=*) echo "${word#*=}" >job.sh; echo $$ >job.pid; exec sh job.sh;;
    esac; done""",
    "srun": 'while [ "${1#--}" != "$1" ]; do echo "$1" >>srun.flags; shift; done; "$@"',
    "python": "printf '%s\\n' \"$@\"",
}
# Trains for a minute at most, and takes a moment to save on SIGTERM. Its status is not a signal's.
TRAINER = """#!/bin/sh
trap 'sleep 0.3; echo saved; exit 7' TERM
echo training
echo $$ >>"$STARTS"
for _ in $(seq 600); do sleep 0.1; done
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="a TPU host's programs are Linux's")


class Launcher:
    """Runs the scripts in a folder that stands for a host's home."""

    def __init__(self, home):
        self.home, self.tools = home, home / "protodiff-jax/.venv/bin"
        self.tools.mkdir(parents=True)
        for name, body in STAND_INS.items():
            (self.tools / name).write_text(f"#!/bin/sh\n{body}\n")
            (self.tools / name).chmod(0o755)
        self.python, self.starts = self.tools / "python", home / "starts"
        self.starts.touch()

    def start(self, script, *words, **variables):
        variables |= {"PYTHON": str(self.python), "STARTS": str(self.starts)}
        return subprocess.Popen(
            ["bash", LAUNCH / script, *words],
            env={"PATH": f"{self.tools}:/usr/bin:/bin", **variables},
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # Under nohup the scripts would inherit an ignored SIGHUP.
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )

    def __call__(self, *words, **variables):
        process = self.start(*words, **variables)
        output = process.communicate(timeout=60)
        return subprocess.CompletedProcess(words, process.returncode, *output)

    def trainers(self):
        """The process numbers of those that have started, once there is one."""
        deadline = time.monotonic() + 60
        while not self.starts.read_text() and time.monotonic() < deadline:
            time.sleep(0.02)
        return [int(word) for word in self.starts.read_text().split()]


@pytest.fixture
def launch(tmp_path):
    return Launcher(tmp_path)


@on_linux
@pytest.mark.parametrize("script", SCRIPTS)
def test_flags_reach_the_train_command_unchanged(launch, script):
    result = launch(script, *SCRIPTS[script], "--", *AWKWARD)
    main, *words = result.stdout.splitlines()
    assert (result.returncode, words) == (0, ["train", "--distributed", *AWKWARD])
    assert main.endswith("launch/main.py")


def test_a_pods_dry_run_prints_its_commands(launch):
    flags = ["--dry-run", "--setup", "--project=p", "--internal-ip", "--", *AWKWARD]
    pack, copy, install, train = map(shlex.split, launch(*POD, *flags).stdout.splitlines())
    assert all((LAUNCH.parent / name).exists() for name in pack[5:])
    assert copy[:6] == ["gcloud", "compute", "tpus", "tpu-vm", "scp", pack[2]]
    assert install[:-1] == train[:-1]
    assert train[4:6] == ["ssh", "pod"]
    assert train[6:-1] == copy[7:] == ["--zone=z", "--project=p", "--internal-ip", "--worker=all"]
    assert ".[tpu,data]" in install[-1]
    assert shlex.split(train[-1])[-3:] == AWKWARD


@on_linux
def test_a_pods_run_outlives_its_connection_and_is_never_doubled(launch):
    launch.python.write_text(TRAINER)
    first = launch.start(*POD, "--", *AWKWARD)
    (trainer,) = launch.trainers()
    os.killpg(first.pid, signal.SIGHUP)
    first.communicate(timeout=60)

    second = launch.start(*POD, "--", *AWKWARD)
    assert second.stdout.readline() == "training\n"
    for flags in (["--", *AWKWARD, "--config.seed=1"], ["--setup", "--", *AWKWARD]):
        refused = launch(*POD, *flags)
        assert (refused.returncode, "run is going on" in refused.stderr) == (2, True)
    assert launch(*POD, "--stop").returncode == 0
    assert (second.communicate(timeout=60)[0], second.returncode) == ("saved\n", 7)
    assert launch.trainers() == [trainer]
    assert launch(*POD, "--stop").returncode == 0


@on_linux
def test_gclouds_retry_does_not_restart_a_run_that_has_ended_but_the_user_can(launch):
    launch.python.write_text('#!/bin/sh\necho $$ >>"$STARTS"; exit 2')
    for count in (1, 2):
        assert launch(*POD, "--", *AWKWARD, TRIES="1 2").returncode == 2
        assert len(launch.trainers()) == count


def test_a_cancelled_slurm_job_lasts_until_the_trainer_has_saved(launch):
    launch.python.write_text(TRAINER)
    job = launch.start("slurm.sh", "--", *AWKWARD)
    for process in (*launch.trainers(), int((launch.home / "job.pid").read_text())):
        os.kill(process, signal.SIGTERM)
    assert (job.communicate(timeout=60)[0], job.returncode) == ("training\nsaved\n", 7)


@pytest.mark.parametrize(("flags", "cpus"), [([], 4), (["--cpus-per-task=12"], 12)])
def test_srun_is_told_the_jobs_cpus(launch, flags, cpus):
    launch("slurm.sh", *flags, "--", *AWKWARD)
    assert f"--cpus-per-task={cpus}" in (launch.home / "srun.flags").read_text().split()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["--cpus-per-task=4", "--mem-per-gpu=24G"]),
        (["--mem=64G"], ["--cpus-per-task=4", "--mem=64G"]),
        (["--cpus-per-gpu=2", "--mem-per-cpu", "4G"], ["--cpus-per-gpu=2", "--mem-per-cpu"]),
        (["-c8"], ["--mem-per-gpu=24G", "-c8"]),
    ],
)
def test_slurm_is_asked_for_cpus_and_memory_in_one_way_each(launch, flags, expected):
    words = shlex.split(launch("slurm.sh", "--dry-run", *flags, "--", *AWKWARD).stdout)
    assert [word for word in words if word.startswith(("--cpus", "-c", "--mem"))] == expected


@pytest.mark.parametrize("gpus", ["4", "a100:4", "1g.10gb:3,v100:1"])
def test_slurm_gets_a_task_for_each_gpu_and_the_users_flags(launch, gpus):
    flags = ["--nodes=2", f"--gpus-per-node={gpus}", "--time=60"]
    words = shlex.split(launch("slurm.sh", "--dry-run", *flags, "--", *AWKWARD).stdout)
    assert words[0] == "sbatch"
    assert {"--ntasks-per-node=4", *flags} < set(words)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_space_may_stand_for_a_flags_equals_sign(launch, script):
    spaced = [word for flag in SCRIPTS[script] for word in flag.split("=")]
    first, second = (
        launch(script, "--dry-run", *flags, "--", *AWKWARD) for flags in (SCRIPTS[script], spaced)
    )
    assert (second.returncode, second.stdout) == (0, first.stdout)


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        ("tpu_pod.sh", ["--", *AWKWARD], "--tpu and --zone"),
        ("tpu_pod.sh", ["--tpu=pod", "--zone=z", "--", "--config=demo"], "--workdir"),
        ("tpu_pod.sh", ["--config=demo"], "after --"),
        ("slurm.sh", ["--nodes=0", "--", "--config=demo"], "1 or more"),
        ("slurm.sh", ["--gpus-per-node=a100", "--", "--config=demo"], "a100:4"),
        ("slurm.sh", [], "after --"),
        ("slurm.sh", ["--nodes"], "after --"),
    ],
)
def test_mistakes_are_refused(launch, script, words, message):
    result = launch(script, *words)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", LAUNCH / "main.py", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--coordinator" in result.stdout
    assert "argparse" in imported
    assert not imported & {"jax", "numpy"}
