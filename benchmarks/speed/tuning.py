"""One step of `tune`, and the same step in PyTorch. `make bench` takes `tune_step` from here."""

import functools
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.speed.workloads import Work
from protodiff_jax import hub
from protodiff_jax.hub.tuned import named_tensors
from protodiff_jax.labelling.tuning import EFFORTS
from protodiff_jax.runtime import backend
from protodiff_jax.training import fine_tuning
from protodiff_jax.training.fine_tuning import BATCH, Head, Tuner

_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_HEADS, _PATCH, _DEPTH, _WAY = 6, 14, 12, 10


def steps(modes: dict[str, bool]) -> tuple[Work, dict[str, Work]]:
    """Ours and each mode's, on DINOv2-small at the first effort. A call returns the loss.

    All multiply in bfloat16 where the processor is fast at it.
    """
    embedder = hub.load_pretrained(f"facebook/dinov2-small@{EFFORTS[0].size}:layers")
    assert embedder.network is not None
    tuner, random = Tuner(embedder.network), np.random.default_rng(0)
    coarse = random.integers(256, size=(BATCH, 7, 7, 3), dtype=np.uint8)
    pixels = coarse.repeat(EFFORTS[0].size // 7, 1).repeat(EFFORTS[0].size // 7, 2)
    labels = np.arange(BATCH) % _WAY
    head = Head.of(embedder.encode(pixels), random.permutation(labels), _WAY)
    state, rate = tuner.begin(head), tuner.rate / 100  # A small step, so that rounding stays small.

    def ours() -> float:
        nonlocal state
        state, loss = tuner.step(state, pixels, labels, rate)
        return loss

    batch = torch.tensor(pixels), torch.tensor(labels)
    peers = {who: _Peer(tuner, head, rate, compiled) for who, compiled in modes.items()}
    return ours, {who: functools.partial(peer.step, *batch) for who, peer in peers.items()}


class _Peer:
    """Fused attention and fused Adam. The frozen half is rounded once, and has no gradient."""

    def __init__(self, tuner: Tuner, head: Head, rate: float, compiled: bool) -> None:
        self.bfloat16, self.head = backend.has_fast_bfloat16(), [*map(torch.tensor, head)]
        self.tensors = {}
        for name, array in named_tensors(tuner.network.weights).items():
            tensor = torch.tensor(np.asarray(array), requires_grad=name in tuner.start)
            is_rounded = self.bfloat16 and name.startswith("blocks") and tensor.ndim == 2
            self.tensors[name] = (
                tensor.bfloat16() if is_rounded and name not in tuner.start else tensor
            )
        tuned = [self.tensors[name] for name in tuner.start]
        self.optimizer = torch.optim.Adam(tuned, rate, fine_tuning.BETAS, fused=True)
        self.loss: Any = torch.compile(self._loss) if compiled else self._loss

    def step(self, pixels: torch.Tensor, labels: torch.Tensor) -> float:
        loss = self.loss(pixels, labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def _loss(self, pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        images = ((pixels / 255 - _MEAN) / _STD).permute(0, 3, 1, 2)
        tokens = self._dense("patches", functional.unfold(images, _PATCH, stride=_PATCH).mT)
        first = self.tensors["class_token"].expand(len(tokens), 1, -1)
        tokens, layers = torch.cat([first, tokens], 1) + self.tensors["positions"], []
        for depth in range(_DEPTH):
            with torch.autocast("cpu", enabled=self.bfloat16):
                tokens = self._block(f"blocks/{depth}", tokens)
            if depth in (5, 8, 11):
                layers.append(self._norm("norm", tokens))
        parts = [layers[-1][:, 0], *(layer[:, 1:].mean(1) for layer in layers)]
        features = functional.normalize(torch.cat([*map(functional.normalize, parts)], 1))
        centre, directions = self.head
        logits = fine_tuning.SHARPNESS * functional.normalize(features - centre) @ directions.T
        return functional.cross_entropy(logits, labels)

    def _block(self, name: str, tokens: torch.Tensor) -> torch.Tensor:
        normed = self._norm(f"{name}/attention_norm", tokens)
        query, key, value = (
            self._dense(f"{name}/{part}", normed).unflatten(2, (_HEADS, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        read = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self._dense(f"{name}/attention_out", read.transpose(1, 2).flatten(2))
        hidden = self._dense(f"{name}/mlp_in", self._norm(f"{name}/mlp_norm", tokens))
        return tokens + self._dense(f"{name}/mlp_out", functional.gelu(hidden))

    def _dense(self, name: str, tokens: torch.Tensor) -> torch.Tensor:
        return functional.linear(
            tokens, self.tensors[f"{name}/weight"], self.tensors[f"{name}/bias"]
        )

    def _norm(self, name: str, tokens: torch.Tensor) -> torch.Tensor:
        weight, bias = self.tensors[f"{name}/weight"], self.tensors[f"{name}/bias"]
        return functional.layer_norm(tokens, weight.shape, weight, bias, 1e-6)
