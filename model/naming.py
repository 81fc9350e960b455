"""For a part whose tensors are not named after its attribute."""

from typing import TypeVar

from corelm.ops.layer import Layer

Part = TypeVar("Part", bound=Layer)


def named(name: str, part: Part) -> Part:
    """Gives the path of its tensors in the checkpoint, from the layer that holds it."""
    return rooted(f"{{parent}}.{name}", part)


def rooted(path: str, part: Part) -> Part:
    """The same, from the checkpoint's root."""
    part.parameters = tuple(
        p._replace(name=p.name.replace("{self}", path)) for p in part.parameters
    )
    return part
