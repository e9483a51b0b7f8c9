"""`lda` on `:layers` beside other methods, on EuroSAT and CropDisease.

    python -m benchmarks.accuracy.practitioner --data=FOLDER [--tables=accuracy,...]

The folder holds eurosat/2750/ and crop-disease/. Tasks have 15 queries a class.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy import practitioner_tasks as tasks
from benchmarks.accuracy.practitioner_sets import interval
from benchmarks.accuracy.practitioner_tasks import Episodes, draw_episodes, print_table
from protodiff_jax import hub
from protodiff_jax.data.folders import list_classes
from protodiff_jax.hub.features import embed_files
from protodiff_jax.hub.names import PLAIN_ENCODER
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import Seen
from protodiff_jax.methods import novelty
from protodiff_jax.models.names import METHODS

FOLDERS = {"EuroSAT": "eurosat/2750", "CropDisease": "crop-disease"}
QUERIES = 15

Rows = Iterator[tuple[object, ...]]


def each_task(features: np.ndarray, episodes: Episodes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each episode's support and queries."""
    for support, query in zip(episodes.support, episodes.query, strict=True):
        yield features[support], features[query]


def accuracy(features: np.ndarray, labels: np.ndarray) -> Rows:
    """5-way 5-shot, 600 tasks|Accuracy|Less `lda`'s"""
    episodes = draw_episodes(labels, [5] * 5, QUERIES, 600)
    token = features[:, : features.shape[1] // 4]
    # With all its components PCA is a rotation, which changes nothing but the time.
    peer = make_pipeline(StandardScaler(), PCA(svd_solver="full"), LogisticRegression())
    scores = {
        name: tasks.episode_logits(METHODS[name], features, episodes)
        for name in ("lda", "logistic_regression", "nearest_mean")
    }
    scores["scikit-learn's scaler and logistic regression"] = np.array(
        [
            peer.fit(support, episodes.support_labels).decision_function(query)
            for support, query in each_task(features, episodes)
        ]
    )
    for name in ("logistic_regression", "nearest_mean"):
        scores[f"{name}, class token alone"] = tasks.episode_logits(METHODS[name], token, episodes)
    default = tasks.accuracies(scores["lda"], episodes)
    for name, each in scores.items():
        found = tasks.accuracies(each, episodes)
        yield name, interval(found), interval(found - default, "+")


def unknown(features: np.ndarray, labels: np.ndarray) -> Rows:
    """5 known and 5 other classes, 200 tasks|AUROC|Others called unknown|Known called unknown"""
    for shot in (5, 20):
        episodes = draw_episodes(labels, [shot] * 5, QUERIES, 200, strangers=5)
        known, other, results = episodes.support_labels, episodes.query_labels >= 5, []
        for support, query in each_task(features, episodes):
            scores = novelty.novelty(novelty.class_directions(support, known), query)
            called = scores > novelty.threshold(support, known)
            results.append(
                (roc_auc_score(other, scores), called[other].mean(), called[~other].mean())
            )
        yield f"{shot}-shot", *map(interval, 100 * np.transpose(results))


def suspects(features: np.ndarray, labels: np.ndarray) -> Rows:
    """One wrong label, 50 tasks|It is named, %|Right labels named, a task"""
    episodes = draw_episodes(labels, [5] * 5, QUERIES, 50)
    given, named = episodes.support_labels.copy(), []
    given[0] = 1
    for support, _ in each_task(features, episodes):
        review = Labeller().learn(Seen.of(support), given).review
        assert review is not None
        named.append([example for example, _ in review.suspects])
    caught = np.array([0 in each for each in named])
    yield "5-way 5-shot", 100 * caught.mean(), np.mean([*map(len, named)]) - caught.mean()


# Each one's docstring is its table's header.
TABLES = {each.__name__: each for each in (accuracy, unknown, suspects)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--tables", default=",".join(TABLES))
    parser.add_argument("--examples", type=int, default=50, help="the first so many of a class")
    arguments = parser.parse_args()
    embedder, sets = hub.load_pretrained(PLAIN_ENCODER), {}
    for name, folder in FOLDERS.items():
        classes = [
            paths[: arguments.examples] for paths in list_classes(arguments.data / folder).values()
        ]
        labels = np.arange(len(classes)).repeat([len(paths) for paths in classes])
        sets[name] = embed_files(embedder, [path for paths in classes for path in paths]), labels
    for table in map(TABLES.__getitem__, arguments.tables.split(",")):
        rows = ((name, *row) for name, each in sets.items() for row in table(*each))
        print_table(("Data", *str(table.__doc__).split("|")), rows)


if __name__ == "__main__":
    main()
