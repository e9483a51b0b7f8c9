"""Training tasks like users': real features, regrouped and distorted, and invented ones."""

from typing import NamedTuple

import numpy as np

Random = np.random.Generator
_MOST_SHOTS, _MOST_COLUMNS = 20, 768


class Shape(NamedTuple):
    """A task's padded number of rows and of classes, and the fewest classes that it may have."""

    rows: int
    way: int
    fewest: int


class Bank(NamedTuple):
    """Real features as `[class, example, dim]`, and for each class all of them, nearest first.

    `elsewhere` has further examples, if any, in another style, such as a catalogue's.
    """

    features: np.ndarray
    elsewhere: np.ndarray
    nearest: np.ndarray


class Drawn(NamedTuple):
    """A padded task. The support comes first, and fills half of the rows at most.

    Attributes:
      labels: −1 for a stranger and for padding.
      support, pool: masks. Labelled rows in neither are new examples.
      prior: logits such as class names might give, or zeros.
    """

    features: np.ndarray
    labels: np.ndarray
    support: np.ndarray
    pool: np.ndarray
    prior: np.ndarray


def make_bank(
    features: np.ndarray, labels: np.ndarray, elsewhere: np.ndarray | None = None
) -> Bank:
    """Groups features by class, keeping as many of each as the smallest class has."""
    elsewhere = np.zeros(len(labels), bool) if elsewhere is None else elsewhere
    features = _energy(features.astype(np.float32) - features[~elsewhere].mean(0, np.float32))

    def by_class(among: np.ndarray) -> np.ndarray:
        rows = [np.flatnonzero(among & (labels == label)) for label in np.unique(labels)]
        size = min(map(len, rows))
        return features[np.stack([each[:size] for each in rows])]

    grouped = by_class(~elsewhere)
    means = grouped.mean(1)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    return Bank(grouped, by_class(elsewhere), np.argsort(-means @ means.T, axis=1))


def draw_task(random: Random, shape: Shape, bank: Bank | None) -> Drawn:
    """A task from a bank that has `shape.fewest` classes or more, or else an invented one."""
    classes, size = bank.features.shape[:2] if bank else (2 * shape.way, shape.rows)
    way = round(_log_uniform(random, shape.fewest, min(shape.way, classes)))
    strangers = int(random.integers(1, way + 3)) if random.random() < 0.3 else 0
    strangers = min(strangers, classes - way)
    merged = min(random.choice([1, 1, 1, 2, 3, 6]), classes // (way + strangers))
    restyled = bank.elsewhere.shape[1] * merged if bank and random.random() < 0.2 else 0
    most = min(restyled or _MOST_SHOTS, _MOST_SHOTS)
    labels, roles = _draw_labels(random, shape.rows, way, strangers, size * merged, most)
    elsewhere = (roles == 0) & (restyled > 0)
    features = _real(random, bank, labels, merged, elsewhere) if bank else _invented(random, labels)
    features = _some_columns(random, features)
    if random.random() < 0.45 and (labels >= way).any() and features.shape[1] >= 32:
        features[labels >= way] = _foreign(random, features[labels >= way])
    if random.random() < 0.06 and features.shape[1] >= 32:
        features[roles == 0] = _from_elsewhere(random, features[roles == 0])
    if random.random() < 0.12:
        sources = _originals(random, labels, roles == 0)
        features = features[sources] + random.random() ** 2 / 2 * features
        labels = labels[sources]
    # With this noise, the prior is exactly the log likelihood of some independent evidence.
    strength = _sometimes(random, 0.12, 2.0)
    prior = strength * (
        _normal(random, len(labels), shape.way) + strength * _hot(labels, shape.way)
    )
    parts = (features, np.where(labels < way, labels, -1) + 1, roles == 0, roles == 1, prior)
    padded = [np.pad(p, [(0, shape.rows - len(p))] + [(0, 0)] * (p.ndim - 1)) for p in parts]
    return Drawn(padded[0], padded[1].astype(np.int32) - 1, *padded[2:])


def _draw_labels(
    random: Random, rows: int, way: int, strangers: int, size: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Labels, at most `size` of each, and roles: 0 in the support, 1 in the pool and 2 if new."""
    most = max(min(rows // 2 // way, size * 3 // 4, most), 1)
    shot = min(random.choice([1, 1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 20]), most)
    shots = random.integers(1, shot + 1, way) if random.random() < 0.25 else np.full(way, shot)
    left = size - np.append(shots, np.zeros(strangers, int))
    concentration = random.choice([0.3, 0.6, 1, 1, 2, 2, 2, 4, 1000])
    shares = random.dirichlet(np.full(way + strangers, concentration)) + 1e-9
    count = int(min(rows - shots.sum(), left.sum() * random.uniform(0.25, 0.9)))
    # Classes arrive at the rates of their shares until they run out: at random, or evenly.
    waits = random.exponential(size=(len(left), left.max()))
    arrivals = (waits if concentration < 1000 else 1 + waits / 20).cumsum(1) / shares[:, None]
    arrivals[np.arange(left.max()) >= left[:, None]] = np.inf
    others = random.permutation(np.argsort(arrivals, axis=None)[: max(count, 2)] // left.max())
    in_pool = 1 + int(
        (len(others) - 1) * random.choice([1, 1, 0.9, 0.8, 0.6, random.random() ** 2])
    )
    roles = np.repeat([0, 1, 2], [shots.sum(), in_pool, len(others) - in_pool])
    return np.append(np.repeat(np.arange(way), shots), others), roles


def _originals(random: Random, labels: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Each row's own number, or that of the row which it nearly copies, as in a burst of photos."""
    rows = np.arange(len(labels))
    first_of_class = (labels[:, None] == labels).argmax(1)
    others = np.where(support, first_of_class, random.integers(len(rows), size=len(rows)))
    chances = np.where(support, _sometimes(random, 0.5, 0.8), random.uniform(0, 0.6))
    return np.where(random.random(len(rows)) < chances, others, rows)


def _real(
    random: Random, bank: Bank, labels: np.ndarray, merged: int, elsewhere: np.ndarray
) -> np.ndarray:
    """Each label is `merged` of the bank's classes. Often they are alike, or moved closer."""
    total, size, _ = bank.features.shape
    needed = (labels.max() + 1) * merged
    reach = total if random.random() < 0.5 else int(_log_uniform(random, 1, 4) * needed)
    candidates = random.permutation(bank.nearest[random.integers(total), :reach])
    free, shrink = np.ones(total, bool), _sometimes(random, 0.4, 0.5)
    choice = merged * random.choice([1, 3, 10])
    features = np.empty((len(labels), bank.features.shape[2]), np.float32)
    for label in np.unique(labels):
        alike = bank.nearest[candidates[free[candidates]][0]]
        members = random.permutation(alike[free[alike]][: choice if merged > 1 else 1])[:merged]
        free[members] = False
        examples = bank.features[members].reshape(merged * size, -1)
        drawn = random.permutation(len(examples))[: (labels == label).sum()]
        features[labels == label] = examples[drawn] - shrink * examples.mean(0)
        rows = np.flatnonzero(elsewhere & (labels == label))
        if len(rows):
            others = random.permutation(np.concatenate(bank.elsewhere[members]))
            features[rows] = others[: len(rows)] - shrink * examples.mean(0)
    if clutter := _sometimes(random, 0.25, 0.7):  # Backgrounds, which all classes share.
        scenes = random.integers(total, size=random.integers(2, 20))
        chosen = random.choice(scenes, len(labels)), random.integers(size, size=len(labels))
        features += clutter * bank.features[chosen]
    return features


def _invented(random: Random, labels: np.ndarray) -> np.ndarray:
    """Classes with a shared spectrum, directions of their own, several modes, and families."""
    count, classes, dim = len(labels), labels.max() + 1, int(_log_uniform(random, 3, 300))
    spectrum = (np.arange(dim) + _log_uniform(random, 1, 10)) ** -random.uniform(0, 0.9)
    between = spectrum ** random.uniform(0.6, 1.8) * random.lognormal(
        0, random.uniform(0, 1.2), dim
    )

    def directions(*shape: int) -> np.ndarray:
        return _energy(_normal(random, *shape, dim) * between.astype(np.float32))

    within = _energy(_normal(random, count, dim) * spectrum)
    rank = int(random.integers(1, 6))
    hidden = _normal(random, count, rank)
    factors = np.sin(hidden @ _normal(random, rank, 6) / 2 + random.uniform(0, 6.3, 6))
    curved = np.einsum("ef,efd->ed", factors, directions(classes, 6)[labels])
    within += _sometimes(random, 0.7, 1.2) * _energy(curved)
    modes = int(random.integers(2, 7))
    mode = (random.random(count) ** 2 * modes).astype(int)
    within += _sometimes(random, 0.4, 0.9) * directions(classes, modes)[labels, mode]
    within *= random.lognormal(0, random.uniform(0, 0.3), (classes, 1))[labels]
    within = _energy(within * random.lognormal(0, random.uniform(0, 0.3), (count, 1)))
    families = directions(classes)[random.integers(random.integers(1, classes + 1), size=classes)]
    means = _energy(directions(classes) + _sometimes(random, 0.5, 1.5) * families)
    # One example tells classes apart about as well as the means' energy exceeds this noise.
    noise = np.sqrt(np.square(within[: count // 2] @ within[count // 2 :].T).mean())
    return _energy(within + np.sqrt(_log_uniform(random, 1.5, 12) * noise) * means[labels])


def _some_columns(random: Random, features: np.ndarray) -> np.ndarray:
    """A random few, or a run of them, which is like another encoder's features."""
    width = features.shape[1]
    columns = random.permutation(width)[:_MOST_COLUMNS]
    if width > _MOST_COLUMNS and random.random() < 0.3:
        columns = np.arange(width // 4) + width // 4 * random.integers(4)
    return features[:, columns].astype(np.float32)


def _from_elsewhere(random: Random, rows: np.ndarray) -> np.ndarray:
    """The same examples as another camera might show them."""
    moved = np.roll(rows, random.integers(1, rows.shape[1]), axis=1)
    offset = random.uniform(0.4, 1.5) * _energy(_normal(random, 1, rows.shape[1]))
    return random.uniform(0.6, 1) * rows + random.uniform(0.2, 1) * moved + offset


def _foreign(random: Random, rows: np.ndarray) -> np.ndarray:
    """Strangers from another kind of picture: far away, and varying in directions of their own."""
    moved = np.roll(rows, random.integers(1, rows.shape[1]), axis=1)
    offset = _log_uniform(random, 0.4, 2.5) * _energy(_normal(random, 1, rows.shape[1]))
    size = float(np.sqrt(np.square(rows).sum(1).mean()))
    return _log_uniform(random, 0.7, 1.6) * moved + size * offset


def _hot(labels: np.ndarray, way: int) -> np.ndarray:
    return (labels[:, None] == np.arange(way)).astype(np.float32)


def _normal(random: Random, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def _log_uniform(random: Random, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _sometimes(random: Random, chance: float, high: float) -> float:
    return random.uniform(0, high) if random.random() < chance else 0.0


def _energy(rows: np.ndarray) -> np.ndarray:
    """Scaled so that the mean squared length is 1."""
    return rows / float(np.sqrt(np.square(rows).sum(-1).mean() + 1e-12))
