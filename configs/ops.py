"""Which ops run their C++ kernel."""

from dataclasses import dataclass, replace

from corelm.configs.errors import StartError
from corelm.configs.rescoring import Rescoring

BASES = ("all", "none")


@dataclass(frozen=True)
class OpConfig:
    """`custom_ops` is vLLM's list: at most one of "all" and "none", with "+name" and "-name"."""

    isa: str
    compiled: bool = False
    custom_ops: tuple[str, ...] = ()
    rescoring: Rescoring = Rescoring()  # noqa: RUF009  (it is immutable)

    def __post_init__(self) -> None:
        if sum(entry in BASES for entry in self.custom_ops) > 1:
            raise StartError('custom_ops takes only one of "all" and "none"')
        for entry in self.custom_ops:
            if entry not in BASES and not (entry[:1] in "+-" and entry[1:]):
                raise StartError(f'custom_ops: write {entry!r} as "all", "none", "+op" or "-op"')
            if entry[0] == "+" and f"-{entry[1:]}" in self.custom_ops:
                raise StartError(f"custom_ops turns {entry[1:]} both on and off: remove one")

    @property
    def multiplies_in_bfloat16(self) -> bool:
        """Whether what meets a bfloat16 weight or cache is rounded to bfloat16 first."""
        return self.isa.startswith(("avx512_bf16", "amx"))

    def enables(self, name: str, always: bool = False) -> bool:
        """`always` marks an op that only its own "-name" turns off."""
        if f"-{name}" in self.custom_ops:
            return False
        if always or f"+{name}" in self.custom_ops or "all" in self.custom_ops:
            return True
        return not self.compiled and "none" not in self.custom_ops

    def uncompiled(self) -> "OpConfig":
        """For an op outside the compiled layers."""
        return replace(self, compiled=False)

    def without(self, *names: str) -> "OpConfig":
        kept = [entry for entry in self.custom_ops if entry in BASES or entry[1:] not in names]
        return replace(self, custom_ops=(*kept, *(f"-{name}" for name in names)))
