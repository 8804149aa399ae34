"""Every compressor by name."""

from thinwire.compress.base import Compressor
from thinwire.errors import InputError, unknown
from thinwire.options import number_in, resolve

# Each class's `parse` takes the words that follow its name in a spec. By reference, so that dense runs need no numba.
COMPRESSORS = {
    "none": "thinwire.compress.identity:Identity",
    "topk": "thinwire.compress.topk:TopK",
    "randk": "thinwire.compress.randk:RandK",
    "sign": "thinwire.compress.sign:Sign",
    "qsgd": "thinwire.compress.rounding:QSGD",
    "natural": "thinwire.compress.rounding:Natural",
    "lowrank": "thinwire.compress.lowrank:LowRank",
}


def compressor(spec: str | Compressor) -> Compressor:
    """The compressor that a spec such as `topk:0.01` or `module:name` names."""
    if isinstance(spec, Compressor):
        return spec
    if not isinstance(spec, str):
        raise InputError(f"A compressor is a spec such as 'topk:0.1' or a Compressor, not {spec!r}.")
    name, *words = spec.split(":")
    if name in COMPRESSORS:
        return resolve(COMPRESSORS[name], "compressor").parse(*words)
    if not words or not words[0].isidentifier():
        raise unknown("compressor", name, [*COMPRESSORS, "module:name"])
    return _own(f"{name}:{words[0]}", words[1:])


def name_of(spec: str | Compressor) -> str:
    """What ranks compare, and a run stores."""
    return spec if isinstance(spec, str) else type(spec).__name__


def _own(reference: str, words: list[str]) -> Compressor:
    """A user's Compressor; or their class or function, called with the further words, as numbers where they are."""
    found = resolve(reference, "compressor")
    if callable(found):
        try:
            found = found(*(int(word) if word.isdecimal() else number_in(word) for word in words))
        except TypeError as error:
            raise InputError(f"Cannot build the compressor {reference!r} from {words}: {error}.") from error
    elif words:
        raise InputError(f"{reference!r} is no class or function, so it takes no arguments. Drop {':'.join(words)!r}.")
    if not isinstance(found, Compressor):
        raise InputError(f"{reference!r} gives {type(found).__name__}. Subclass thinwire.compress.Vectorwise.")
    return found
