"""Reading a whole program before it is lowered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from probe._jax import private
from probe._jax.primitives import Write, write_p

Axes = frozenset[Any]

_PRODUCTS = ("dot_general", "conv_general_dilated")
_ALIKE_AFTER = ("psum", "pmax", "pmin", "all_gather")
_NO_AXES: Axes = frozenset()


class Survey:
    def __init__(self, jaxpr: Any) -> None:
        self.varying: dict[Write, list[Axes]] = {}
        """For each operand, the axes of `shard_map` along which it may differ between devices."""
        self._product_dtypes: set[str] = set()
        self._follow(jaxpr, [_NO_AXES] * len(jaxpr.invars), _NO_AXES, is_typed=True)

    @property
    def compute_dtype(self) -> str | None:
        dtypes = ("float16", "bfloat16", "float32")
        return next((dtype for dtype in dtypes if dtype in self._product_dtypes), None)

    def _follow(
        self, jaxpr: Any, inputs: Sequence[Axes], manual: Axes, *, is_typed: bool
    ) -> list[Axes]:
        """Types say what varies, but not under `pmap` or `check_vma=False`. There the data does."""
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def axes_of(atom: Any) -> Axes:
            return _NO_AXES if isinstance(atom, Literal) else known.get(atom, _NO_AXES)

        for eqn in jaxpr.eqns:
            given = list(map(axes_of, eqn.invars))
            if eqn.primitive is write_p:
                typed = [private.varying_axes(atom.aval) for atom in eqn.invars]
                self._note(eqn.params["write"], typed if is_typed else given)
            elif eqn.primitive.name in _PRODUCTS:
                self._product_dtypes.update(atom.aval.dtype.name for atom in eqn.invars)
            results = self._results(eqn, given, manual, is_typed)
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(axes_of, jaxpr.outvars))

    def _results(self, eqn: Any, given: list[Axes], manual: Axes, is_typed: bool) -> list[Axes]:
        name, params, inner = (
            eqn.primitive.name,
            eqn.params,
            list(private.core.jaxprs_in_params(eqn.params)),
        )
        if name == "shard_map":
            split = [frozenset(jax.tree.leaves(tuple(spec))) for spec in params["in_specs"]]
            inputs = list(map(frozenset.union, given, split))
            axes = frozenset(params["mesh"].axis_names)
            self._follow(inner[0], inputs, axes, is_typed=params["check_vma"])
        elif name != "scan" and [_arity(body) for body in inner] == [_arity(eqn)]:  # a call
            return self._follow(inner[0], given, manual, is_typed=is_typed)
        else:
            for body in inner:
                self._follow(body, [manual] * len(body.invars), manual, is_typed=is_typed)
        axes = manual if inner else _NO_AXES.union(*given)
        named = frozenset(jax.tree.leaves(params.get("axis_name", params.get("axes", ())))) & manual
        is_alike = name in _ALIKE_AFTER and not params["axis_index_groups"]
        return [axes - named if is_alike else axes | named] * len(eqn.outvars)

    def _note(self, write: Write, varying: list[Axes]) -> None:
        if first := write.gradients:
            # Devices that apply the same gradients hold the same weights, whatever their type says.
            apart = _NO_AXES.union(*varying[:first])
            varying[first:] = [axes & apart for axes in varying[first:]]
        self.varying[write] = list(map(frozenset.union, varying, self.varying.get(write, varying)))


def _arity(body: Any) -> tuple[int, int]:
    return len(body.invars), len(body.outvars)
