import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import UserError, choose
from protodiff_jax.labelling import choosing
from protodiff_jax.labelling.related import find_copies
from protodiff_jax.labelling.seen import LOOKS, Seen
from tests.tiny_models import noise

RANDOM = np.random.default_rng(0)
GROUPS = np.arange(8).repeat([60, 40, 30, 20, 20, 10, 10, 10])
FEATURES = RANDOM.normal(size=(8, 48))[GROUPS] + RANDOM.normal(size=(200, 48)) / 3


def test_each_choice_is_the_one_that_shortens_the_distances_most(monkeypatch):
    monkeypatch.setattr(choosing, "_REVISIONS", 0)
    points, chosen = noise((40, 3), 0), []
    distances = np.square(points[:, None] - points).sum(2)
    for _ in range(10):
        chosen.append(min(range(40), key=lambda row: distances[[*chosen, row]].min(0).sum()))
    assert choose(points, 10).tolist() == chosen


def test_a_first_choice_between_two_groups_gives_way_to_a_typical_one():
    points = [[0.0], [1.0], [2.0], [3.0], [4.0], [50.0], [51.0], [52.0]]
    assert choose(points, 1).tolist() == [4]
    assert choose(points, 2).tolist() == [2, 6]


def test_every_group_gets_a_label_and_it_goes_on_from_those_that_have_one():
    order = choose(FEATURES, 12)
    assert sorted(GROUPS[order[:8]]) == [*range(8)]
    assert set(GROUPS[choose(FEATURES, 3, labelled=FEATURES[order[:5]])]) == {*GROUPS[order[5:8]]}


def test_a_large_collection_is_sampled_in_rounds_and_repeats_are_passed_over(monkeypatch):
    monkeypatch.setattr(choosing, "_CHOICES_A_ROUND", 30)
    order = choosing.pick(np.tile(FEATURES, (3, 1)), 500, sample=100) % 200
    assert sorted(order) == [*range(200)]
    assert len(set(GROUPS[order[:8]])) == 8


@pytest.mark.parametrize(("features", "count"), [(FEATURES, 0), (FEATURES, 10**6), ([[np.nan]], 1)])
def test_a_mistake_is_a_clear_error(features, count):
    with pytest.raises(UserError):
        choose(features, count)


def test_the_pictures_of_a_fixed_camera_are_not_copies_of_each_other():
    thumbnails = 128 + 90 * noise((1, 1728), 0) + RANDOM.normal(size=(6, 1728)) * 3
    thumbnails[5] = thumbnails[1] + (noise((1728,), 1) > 0.9)
    looks = np.hstack([thumbnails, np.eye(6, 8)])
    assert find_copies(Seen.of(FEATURES[:6], looks)).tolist() == [0, 1, 2, 3, 4, 1]


def test_a_faint_picture_is_known_after_jpeg_and_told_from_its_like(tmp_path):
    def sea(seed, colour=(41, 67, 92)):
        ripples = noise((16, 16, 1), seed).repeat(4, 0).repeat(4, 1)
        return Image.fromarray(np.uint8(colour + 2 * ripples))

    sea(0).save(tmp_path / "copy.jpg", quality=60)
    images = [sea(0), sea(1), Image.open(tmp_path / "copy.jpg"), sea(2, (99, 99, 50))]
    thumbnails = np.stack([LOOKS.prepare(image) for image in images])
    assert find_copies(Seen.of(FEATURES[:4], thumbnails)).tolist() == [0, 1, 0, 3]


def test_the_command_chooses_among_images_or_their_features(cli, predict, encoder):
    def chosen(*flags):
        status, printed, _ = cli("choose", *flags)
        assert (status, printed.splitlines()[0]) == (0, "path,label,check")
        return [line.removesuffix(",,") for line in printed.splitlines()[1:]]

    images = (f"--encoder={encoder}", "--data=new")
    first = chosen(*images, "--count=3")
    assert sorted(path[4] for path in first) == ["0", "1", "2"]
    assert cli("embed", *images, "--out=new.npz")[0] == 0
    Path("done.csv").write_text(f"path,label\n{first[0]},a\n{first[1]},\n")
    for data in (images, ["--data=new.npz"]):
        assert chosen(*data, "--count=2", "--support=done.csv") == first[1:]
    status, _, err = cli("choose", *images, "--count=2", "--out=done.csv")
    assert status and "--overwrite" in err and f"{first[0]},a" in Path("done.csv").read_text()
    for _ in range(2):
        assert cli("choose", *images, "--count=2", "--out=empty.csv")[0] == 0
    shutil.copy("new/0-8.png", "new/same.png")
    Image.open("new/1-8.png").resize((90, 72)).save("new/larger.jpg", quality=95)
    assert len(chosen(*images, "--count=20")) == 6
    assert len(choose(sorted(Path("new").iterdir()), 20, encoder=encoder)) == 6


def test_cluster_names_the_example_nearest_each_mean(cli, tmp_path):
    np.savez(tmp_path / "x.npz", features=[[0], [1], [2], [52], [50], [51]], paths=[*"abcdef"])
    assert cli("cluster", f"--data={tmp_path / 'x.npz'}", f"--typical={tmp_path / 't.csv'}")[0] == 0
    assert (tmp_path / "t.csv").read_text() == "path,cluster,size\nb,0,3\nf,1,3\n"
