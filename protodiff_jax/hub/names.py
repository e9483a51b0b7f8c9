"""What the name of an encoder means: `MODEL[@SIZE][:OPTION...]`, or several joined by `+`.

A model on the Hub may end in `#REVISION`.
"""

import os
import re

from protodiff_jax.errors import UserError

DEFAULT_ENCODER = "facebook/dinov2-small:readouts"
# The default of what takes an image's features as one vector: clustering, and the other methods.
PLAIN_ENCODER = "facebook/dinov2-small:layers"
BEST_ENCODER = f"{DEFAULT_ENCODER}+google/siglip-base-patch16-224:layers"


def parse_name(name: str | os.PathLike[str]) -> tuple[str, int | None, str | None]:
    """The model, the size and the options in the name of one encoder.

    >>> parse_name("facebook/dinov2-small@98:layers")
    ('facebook/dinov2-small', 98, 'layers')
    """
    text = os.path.expanduser(name)
    found = re.fullmatch(r"(.+?)(?:@(\d+))?(?::(\w+(?::\w+)*))?", text)
    if not found:
        raise UserError(f"{text!r} names no encoder. Names look like facebook/dinov2-small.")
    if os.path.exists(text):
        return text, None, None
    return found[1], int(found[2]) if found[2] else None, found[3]


def split_name(name: str | os.PathLike[str]) -> list[str]:
    """The encoders that a name joins, with `best` spelt out. A path that exists is never split.

    >>> split_name("mini-resnet12+timm/resnet18.a1_in1k@96")
    ['mini-resnet12', 'timm/resnet18.a1_in1k@96']
    """
    pieces, parts = os.fspath(name).split("+"), []
    while pieces:
        starts = ("+".join(pieces[:count]) for count in range(len(pieces), 1, -1))
        part = next((start for start in starts if _is_local(start)), pieces[0])
        del pieces[: part.count("+") + 1]
        model = parse_name(part)[0]
        if model == "best" and not _is_local(part):
            if part not in ("best", "best:bfloat16"):
                raise UserError(f"{part} cannot be changed so. Edit its full name: {BEST_ENCODER}")
            parts += [each + part.removeprefix(model) for each in BEST_ENCODER.split("+")]
        else:
            parts.append(os.path.expanduser(part))
    return parts


def absolute_name(name: str | os.PathLike[str]) -> str:
    """A name that means the same encoder from any working directory, and in any release."""
    return "+".join(os.path.abspath(part) if _is_local(part) else part for part in split_name(name))


def moved_name(name: str, places: str | os.PathLike[str]) -> str:
    """`name`, with its models at other `places`. Sizes and options stay, unless they give some.

    >>> moved_name("old/dino@98:layers+old/siglip", "new/dino+new/siglip")
    'new/dino@98:layers+new/siglip'
    """
    old, new = split_name(name), split_name(places)
    if len(old) != len(new):
        return "+".join(new)
    return "+".join(
        place + (ending(part) if not ending(place) else "")
        for part, place in zip(old, new, strict=True)
    )


def ending(name: str) -> str:
    """The size and options at the end of one encoder's name, as they are written."""
    return name.removeprefix(parse_name(name)[0])


def _is_local(name: str) -> bool:
    return os.path.exists(parse_name(name)[0])
