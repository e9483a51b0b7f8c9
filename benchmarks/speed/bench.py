"""Times our steps and their peers in turn, and writes runs/bench.json.

    python -m benchmarks.speed.bench [--only NAME ...] [--out=FILE.json]

A peer is timed only after it has given the same numbers. docs/speed.md describes the rows.
"""

import argparse
import functools
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.speed import pretrained, torch_peers, tuning, workloads
from benchmarks.speed.workloads import CONV4, Steps, Work, configured, seconds
from protodiff_jax import diffusion
from protodiff_jax.episodes import EpisodeSpec, index_classes
from protodiff_jax.evaluation.scores import draw_episodes, score_episodes
from protodiff_jax.files import write_json
from protodiff_jax.methods import Method, bd_cspn
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.plan import Plan
from protodiff_jax.runtime import cores, heap

Row = dict[str, Any]
# Random crops and dropout are left out on both sides, so that the numbers can be compared.
_PLAIN = {"data.min_crop": 1.0, "data.flip": False, "generator.dropout": 0.0}
_METHODS = {"methods": ["protonet", "protodiff"]}
_PLAIN_STAGE_TWO = _PLAIN | _METHODS | {"episodic.freeze_statistics": True}
_TEST_TASKS = 32


class Bench:
    """Each method yields the rows of one group."""

    def __init__(self, rounds: int, clock: Callable[[], float], compile_peers: bool) -> None:
        self.medians = functools.partial(workloads.medians, rounds=rounds, clock=clock)
        self.modes = {"PyTorch, eager": False} | (
            {"PyTorch, compiled": True} if compile_peers else {}
        )
        self.peak = 0.0

    def matmul(self) -> Iterator[Row]:
        """The faster library's rate here is taken for this machine's peak."""
        matrix = np.random.default_rng(0).normal(size=(2048, 2048)).astype(np.float32)
        ours, theirs = jax.device_put(matrix), torch_peers.tensor(matrix)
        row = self._race("matmul", lambda: ours @ ours, {"PyTorch": lambda: theirs @ theirs})
        self.peak = 2 * len(matrix) ** 3 / min(row["seconds"], row["peer_seconds"])
        yield row | {"peak_gflops": self.peak / 1e9}

    def pretrain_step(self) -> Iterator[Row]:
        yield self._pretraining("pretrain_step", configured("mini_1shot:paper", CONV4, _PLAIN))

    def resnet12_step(self) -> Iterator[Row]:
        """A quarter of the paper's batch, since a whole one takes many seconds and gigabytes."""
        plan = configured("mini_1shot:paper", _PLAIN, {"pretrain.batch": 32})
        yield self._pretraining("resnet12_step", plan)

    def _pretraining(self, name: str, plan: Plan) -> Row:
        steps = Steps(workloads.stage(plan, "pretrain"))
        peer = functools.partial(torch_peers.Pretraining, plan.config, *_inputs(steps))
        return self._race_steps(name, steps, peer, _encoder_flops(plan, plan.pretrain.batch))

    def protodiff_step(self) -> Iterator[Row]:
        plan = configured("mini_1shot:paper", CONV4, _PLAIN_STAGE_TWO)
        stage = workloads.stage(plan, "protodiff")
        state = jax.device_get(stage.state)
        # A decoder that starts at zero would hide the denoiser from the comparison.
        decoder = state.params["generator"]["network"]["decoder"]
        noise = np.random.default_rng(0).normal(0, 1e-3, decoder["kernel"].shape)
        decoder["kernel"] = noise.astype(np.float32)
        steps = Steps(stage, state)
        params, batch = _inputs(steps)
        draws = _diffusion_draws(plan.config, batch.keys, len(decoder["bias"]))
        peer = functools.partial(torch_peers.ProtoDiff, plan.config, params, batch, draws)
        yield self._race_steps("protodiff_step", steps, peer, _protodiff_flops(plan, params))
        yield from self._costs(plan, steps, "")

    def costs_5shot(self) -> Iterator[Row]:
        plan = configured("mini_5shot:paper", CONV4, _PLAIN_STAGE_TWO)
        yield from self._costs(plan, None, "_5shot")

    def costs_shipped(self) -> Iterator[Row]:
        yield from self._costs(configured("mini_1shot:joint", CONV4, _METHODS), None, "_shipped")

    def imp_step(self) -> Iterator[Row]:
        plain = {"optimizer": "sgd", "schedule": "constant", "clip": 0.0, "warmup": 0.0, "tasks": 1}
        plain |= {"learning_rate": 1e-3, "head_learning_rate": 1e-3, "augment": False}
        plain |= {"way": 0, "query": 0, "labelled_share": 1.0, "weight_decay": 0.0}
        changes = {f"episodic.{key}": value for key, value in plain.items()} | {"pretrain.steps": 0}
        plan = configured("imp_omniglot_semi:paper", changes, {"data.store_size": 28})
        steps = Steps(workloads.stage(plan, "imp"))
        params, batch = _inputs(steps)
        peer = functools.partial(torch_peers.IMP, plan.config, params, batch)
        yield self._race_steps("imp_step", steps, peer, _encoder_flops(plan, batch.inputs.shape[1]))

    def evaluate(self) -> Iterator[Row]:
        """Features of the size of miniImageNet's test split under a ResNet-12."""
        random, labels, spec = (
            np.random.default_rng(0),
            np.repeat(np.arange(20), 600),
            EpisodeSpec(),
        )
        features = random.normal(size=(20, 512))[labels] + random.normal(0, 2.5, (len(labels), 512))
        features = features.astype(np.float32)
        episodes = draw_episodes(index_classes(labels), spec, 2000, 0)
        fit = functools.partial(
            bd_cspn.fit, bd_cspn.Settings(centring=0.0, sharpness=1.0, shift=1.0)
        )
        method = Method("bd_cspn", fit, bd_cspn.score)
        ours = functools.partial(
            score_episodes, method, features, episodes, spec, transductive=True
        )
        peer = torch_peers.easyfsl_evaluation(features, episodes)
        row = self._race("evaluate", ours, {"EasyFSL": peer})
        yield row | {"episodes_that_differ": _within(np.mean(abs(ours() - peer()) > 1e-3), 0.005)}

    def tune_step(self) -> Iterator[Row]:
        """The second loss shows that the first update was the same too."""
        ours, peers = tuning.steps(self.modes)
        losses = np.array([[work(), work()] for work in (ours, *peers.values())])
        error = _within(np.abs(losses / losses[0] - 1).max(), 3e-2)
        yield self._warm_race("tune_step", ours, peers) | {
            "error": error,
            "losses": losses.tolist(),
        }

    def encode_dinov2(self) -> Iterator[Row]:
        yield self._encoding("encode_dinov2", pretrained.DINOV2, 24)

    def encode_siglip(self) -> Iterator[Row]:
        yield self._encoding("encode_siglip", pretrained.SIGLIP, 8)

    def _encoding(self, name: str, model: str, images: int) -> Row:
        """Seconds an image, from JPEG files to features."""
        with pretrained.encoding(model, images) as (ours, peers, error):
            return self._warm_race(name, ours, peers, images) | {"error": _within(error, 1e-4)}

    def _costs(self, plan: Plan, steps: Steps | None, suffix: str) -> Iterator[Row]:
        """ProtoDiff's seconds a task beside ProtoNet's, on the same encoder and optimizer."""
        steps = steps or Steps(workloads.stage(plan, "protodiff"))
        plain = Steps(workloads.stage(plan, "protonet"))

        def testing(stage: Any, bfloat16: bool = False) -> Work:
            weights = {"params": stage.state.params, "statistics": stage.state.statistics}
            tested = make_plan(plan.settings | {"sampler.bfloat16": bfloat16})
            return workloads.testing(tested, stage.name, weights | stage.constants, _TEST_TASKS)

        tests, peer = {f"test_cost{suffix}": testing(steps.stage)}, testing(plain.stage)
        if not suffix:
            tests["test_cost_bfloat16"] = testing(steps.stage, bfloat16=True)
        yield self._race(f"train_cost{suffix}", steps, {"ProtoNet": plain}, plan.episodic.tasks)
        for name, ours in tests.items():
            yield self._race(name, ours, {"ProtoNet": peer}, _TEST_TASKS)

    def _race(self, name: str, ours: Work, peers: dict[str, Work], tasks: int = 1) -> Row:
        """Our median beside the fastest peer's. The first call of each is timed apart."""
        first = {who: seconds(work) for who, work in {"ours": ours, **peers}.items()}
        return self._warm_race(name, ours, peers, tasks) | {"first_call_seconds": first}

    def _warm_race(self, name: str, ours: Work, peers: dict[str, Work], tasks: int = 1) -> Row:
        times = {who: time / tasks for who, time in self.medians({"ours": ours, **peers}).items()}
        peer = min(peers, key=times.__getitem__)
        row = {
            "name": name,
            "seconds": times.pop("ours"),
            "peer": peer,
            "peer_seconds": times[peer],
        }
        return row | {"peers": times}

    def _race_steps(
        self, name: str, steps: Steps, peer: Callable[[bool], torch_peers.Step], flops: float
    ) -> Row:
        """As `_race`, once each peer's first step has given our loss and our change of weights."""

        def first_kernel() -> np.ndarray:
            block = steps.state.params["encoder"]["block_1"]
            return np.array(block.get("kernel", block.get("kernel_0")))

        before, losses, first, differences = first_kernel(), [], {}, {}
        first["ours"] = seconds(lambda: losses.append(steps()["loss"]))
        change, peers = (
            first_kernel() - before,
            {who: peer(mode) for who, mode in self.modes.items()},
        )
        for who, theirs in peers.items():
            first[who] = seconds(lambda theirs=theirs: losses.append(theirs()))  # type: ignore[misc]
            error = np.linalg.norm(theirs.encoder.first_kernel() - before - change)
            differences[who] = {
                "loss": _within(abs(losses[-1] / losses[0] - 1), 2e-3),
                "update": _within(error / np.linalg.norm(change), 5e-2),
            }
        row = self._warm_race(name, steps, dict(peers))
        share = flops / row["seconds"] / self.peak
        return row | {
            "first_call_seconds": first,
            "differences": differences,
            "share_of_peak": share,
        }


def _within(difference: Any, tolerance: float) -> float:
    if not difference <= tolerance:
        raise RuntimeError(f"A peer's numbers differ from ours by {difference:.2g}.")
    return float(difference)


def _inputs(steps: Steps) -> tuple[Any, Any]:
    """The weights and the batch of the next step, without the batch's axis of devices."""
    batch = jax.tree.map(lambda array: np.concatenate(np.asarray(array)), steps.batch)
    return jax.tree.map(np.array, steps.state.params), batch


def _diffusion_draws(config: Any, keys: Any, dim: int) -> Any:
    """ᾱ_t, t and the noise, as `protodiff.task_loss` draws them from a task's key."""
    way, last = config.episode.way, config.generator.timesteps

    def draw(key: Any) -> Any:
        time_key, noise_key = jax.random.split(jax.random.split(jax.random.split(key, 3)[2], 5)[0])
        times = jax.random.randint(time_key, (way,), 1, last + 1)
        levels = diffusion.make_schedule(config.generator.schedule, last)[times]
        return levels, times, jax.random.normal(noise_key, (way, dim))

    return jax.jit(jax.vmap(draw))(jax.random.wrap_key_data(keys))


def _encoder_flops(plan: Plan, images: int) -> float:
    """Of direct convolutions: forward, for the weights, and for all inputs but the images."""
    side, channels, total = plan.data.image_size, plan.data.channels, 0.0
    for block, width in enumerate(plan.encoder.network.widths):
        total += (3 if block else 2) * 2 * 9 * side**2 * channels * width
        if plan.encoder_name == "resnet12":
            total += 3 * 2 * side**2 * width * (2 * 9 * width + channels)
        side, channels = side // 2, width
    return images * total


def _protodiff_flops(plan: Plan, params: Any) -> float:
    episode, weights = (
        plan.test_spec,
        sum(leaf.size for leaf in jax.tree.leaves(params["generator"])),
    )
    images = episode.way * (episode.shot * (1 + plan.settings["overfit.steps"]) + episode.query)
    return plan.episodic.tasks * (_encoder_flops(plan, images) + 6 * weights * 3 * episode.way)


GROUPS: tuple[str, ...] = (
    "pretrain_step",
    "protodiff_step",
    "evaluate",
    "imp_step",
    "costs_shipped",
    "costs_5shot",
)
GROUPS += ("resnet12_step", "encode_dinov2", "encode_siglip", "tune_step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--out", type=Path, default=Path("runs/bench.json"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--eager", action="store_true", help="do not also try torch.compile")
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    heap.keep_freed_memory()
    cores.make_devices()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    # torch.compile builds its kernels with the system's C++ compiler.
    bench = Bench(arguments.rounds, clock, not arguments.eager and bool(shutil.which("g++")))
    rows = []
    for group in ("matmul", *arguments.only):
        for row in getattr(bench, group)():
            rows.append(row)
            write_json(arguments.out, rows)
            times = f"{row['seconds']:8.4f} s  {row['peer_seconds']:8.4f} s"
            ratio = row["seconds"] / row["peer_seconds"]
            print(f"{row['name']:20}{times}  {ratio:5.2f} of the time of {row['peer']}", flush=True)
    print(f"Wrote {arguments.out}.", file=sys.stderr)


if __name__ == "__main__":
    main()
