"""Modules that are made of other modules. All that is not mathematics follows from the list of their children."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Scalar

from latentkit.core.batch import Batch
from latentkit.core.constraints import REAL
from latentkit.core.family import Family, PseudoRows
from latentkit.core.module import Module, named_leaves, no_prior, replace, supports, with_fixed
from latentkit.core.parameters import Axis, Estimates, Over, Param, Params
from latentkit.core.records import Collapse, Context, Diagnosis, Evidence, Hints, Inputs
from latentkit.data.summary import Summary


class Child(NamedTuple):
    """A module within another.

    Attributes:
        module: the child itself.
        prefix: what comes before the names of its estimates, such as "age.".
        renamed: the names that the parent gives to some of its estimates.
        columns: the positions of the modelled columns that it sees, if not all.
        n_subcomponents: if given, its components are so many within each of the parent's. Its estimates then get a
            second axis for them.
    """

    module: Any
    prefix: str = ""
    renamed: Mapping[str, str] = {}
    columns: tuple[int, ...] | None = None
    n_subcomponents: int | None = None

    def outer_name(self, name: str) -> str:
        return self.prefix + self.renamed.get(name, name)

    def raised(self, estimates: Estimates) -> Estimates:
        """The child's estimates, as the parent shows them."""
        return {self.outer_name(name): self.unmerged(values) for name, values in estimates.items()}

    def lowered(self, estimates: Mapping[str, Any]) -> Estimates:
        """Those of the parent's estimates that may be the child's, as the child knows them."""
        inner = {outer: name for name, outer in self.renamed.items()}
        names = {name: name.removeprefix(self.prefix) for name in estimates if name.startswith(self.prefix)}
        return {inner.get(short, short): self.merged(estimates[name]) for name, short in names.items()}

    def merged(self, tree: Any) -> Any:
        """With the subcomponents of all components on one axis."""
        if self.n_subcomponents is None:
            return tree
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)

    def unmerged(self, tree: Any) -> Any:
        """The inverse of `merged`."""
        if self.n_subcomponents is None:
            return tree
        return jax.tree.map(lambda leaf: leaf.reshape(-1, self.n_subcomponents, *leaf.shape[1:]), tree)

    def described(self, param: Param) -> Param:
        """The description of one of the child's estimates, as the parent gives it."""
        axes = list(param.axes)
        for i, axis in enumerate(axes):
            if self.columns is not None and isinstance(axis, Axis) and axis.over in (Over.COLUMNS, Over.LEVELS):
                own = self.columns if axis.columns is None else tuple(self.columns[j] for j in axis.columns)
                axes[i] = axis._replace(columns=own)
        if self.n_subcomponents is not None:
            axes.insert(1, Axis(Over.SUBCOMPONENTS, self.n_subcomponents))
        inner = param.restriction
        restriction = inner and (lambda estimates: inner(self.lowered(estimates)))
        return param._replace(axes=tuple(axes), stored=None, restriction=restriction)


class Composite(Module):
    """A module whose parameters are those of its children.

    Write `children`. By default its keys name both the module's fields and those of its parameters, which are a named
    tuple. Otherwise also write `with_children`, `split` and `join`.
    """

    missing_cells = True  # as far as the children allow

    @abstractmethod
    def children(self) -> dict[str, Child]:
        """The children, in the order in which their estimates are shown."""

    def with_children(self, modules: Sequence[Module]) -> Self:
        """A copy with other children."""
        return replace(self, **dict(zip(self.children(), modules, strict=True)))

    def split(self, params: Params) -> list[Params]:
        """The parameters of each child."""
        return [child.merged(getattr(params, field)) for field, child in self.children().items()]

    def join(self, params: Params, parts: Sequence[Params]) -> Params:
        """`params`, with those of each child replaced."""
        pairs = zip(self.children().items(), parts, strict=True)
        return params._replace(**{field: child.unmerged(part) for (field, child), part in pairs})

    def each(self, *trees: Params) -> Iterator[tuple[Any, ...]]:
        """Each child, followed by its share of each of the trees, which are like the parameters."""
        return zip(self.children().values(), *map(self.split, trees), strict=True)

    def _families(self) -> list[tuple[int, Child]]:
        """The children that explain the modelled columns, after their positions."""
        return [(i, child) for i, child in enumerate(self.children().values()) if isinstance(child.module, Family)]

    @property
    def exact(self) -> bool:
        return all(child.module.exact for child in self.children().values())

    @property
    def measure(self) -> str | None:
        measures = {child.module.measure for _, child in self._families()}
        return measures.pop() if len(measures) == 1 else None

    def parameters(self) -> dict[str, Param]:
        return {
            child.outer_name(name): child.described(param)
            for child in self.children().values()
            for name, param in child.module.parameters().items()
        }

    def inputs(self) -> Inputs:
        children = list(self.children().values())
        each, families = [child.module.inputs() for child in children], [i for i, _ in self._families()]
        settings = [own.prior or (("rows",) if i in families else ()) for i, own in enumerate(each)]
        return (each[families[0]] if len(families) == 1 else Inputs())._replace(
            covariates=any(own.covariates for own in each),
            extras=tuple(name for own in each for name in own.extras),
            unknown=any(own.unknown for own in each),
            lags=max(own.lags for own in each),
            invalid_rows=partial(_invalid_rows, children, each),
            prior=tuple(name for names in settings for name in names),
        )

    def hints(self) -> Hints:
        each, families = [child.module.hints() for child in self.children().values()], self._families()
        joint = Hints(
            n_subcomponents=max(own.n_subcomponents for own in each),
            max_init_steps=max(own.max_init_steps for own in each),
            gradient_based=any(own.gradient_based for own in each),
            sequence_cost=next((own.sequence_cost for own in each if own.sequence_cost), None),
            may_cut_sequences=any(own.may_cut_sequences for own in each),
        )
        if not families:
            return joint

        def coordinates(batch: Batch) -> np.ndarray:
            parts = [each[i].coordinates(batch.of_columns(child.columns)) for i, child in families]
            return parts[0] if len(parts) == 1 else np.hstack(parts)

        def side_by_side(hint: str, params: Params) -> np.ndarray:
            return np.hstack([getattr(each[i], hint)(self.split(params)[i]) for i, _ in families])

        n_outcomes = 1
        for i, _ in families:
            n_outcomes *= each[i].n_outcomes or 0
        comparable = all(each[i].standardised for i, _ in families)
        return joint._replace(
            coordinates=coordinates,
            euclidean=all(each[i].euclidean for i, _ in families),
            init_smoothing=max(each[i].init_smoothing for i, _ in families),
            sort_key=partial(side_by_side, "sort_key"),
            standardised=partial(side_by_side, "standardised") if comparable else None,
            n_outcomes=n_outcomes or None,
        )

    def prepare(self, context: Context) -> Self:
        return self.with_children([_prepared(child, context) for child in self.children().values()])

    def specialise(self, params: Params, shared: bool) -> Self:
        return self.with_children([child.module.specialise(own, shared) for child, own in self.each(params)])

    def log_prior(self, params: Params) -> Scalar | float:
        return sum(child.module.log_prior(own) for child, own in self.each(params))

    def shorten(self, old: Params, new: Params, size: Scalar | float) -> Params:
        return self.join(new, [child.module.shorten(*pair, size) for child, *pair in self.each(old, new)])

    def metric(self, params: Params) -> Params:
        return self.join(params, [child.module.metric(own) for child, own in self.each(params)])

    def collapse(self, params: Params, mass: np.ndarray, summary: Summary) -> Collapse | None:
        for child, own in self.each(params):
            part = summary if child.columns is None else summary.take(child.columns)
            if found := child.module.collapse(own, mass, part):
                return found
        return None

    def diagnose(self, params: Params, evidence: Evidence | None = None) -> Diagnosis:
        found = Diagnosis()
        for child, own in self.each(params):
            part = child.module.diagnose(own)
            flags = {child.outer_name(name): values for name, values in part.flags.items()}
            found = found.joined(part._replace(flags=flags))
        return found

    def n_params(self, params: Params) -> int | None:
        counts = [child.module.n_params(own) for child, own in self.each(params)]
        return None if None in counts else sum(counts)

    def estimates(self, params: Params) -> Estimates:
        parts = [child.raised(child.module.estimates(own)) for child, own in self.each(params)]
        return {name: values for part in parts for name, values in part.items()}

    def from_estimates(self, estimates: Estimates, like: Params) -> Params:
        parts = zip(self.each(like), self._shared_out(estimates), strict=True)
        return self.join(like, [child.module.from_estimates(given, own) for (child, own), given in parts])

    def hold(self, fixed: Estimates) -> Self:
        pairs = zip(self.children().values(), self._shared_out(fixed), strict=True)
        return self.with_children([with_fixed(child.module, own) for child, own in pairs])

    def impose(self, params: Params) -> Params:
        return self.join(params, [child.module.impose(own) for child, own in self.each(params)])

    def _shared_out(self, estimates: Estimates) -> list[Estimates]:
        """To each child those that it describes, and to a family also those that no child describes."""
        children = list(self.children().values())
        owners = {child.outer_name(name): i for i, child in enumerate(children) for name in child.module.parameters()}
        takers = [i for i, _ in self._families()] or range(len(children))
        shares = [
            {name: values for name, values in estimates.items() if i in ([owners[name]] if name in owners else takers)}
            for i in range(len(children))
        ]
        return [child.lowered(share) for child, share in zip(children, shares, strict=True)]


def _invalid_rows(children: list[Child], inputs: list[Inputs], batch: Batch) -> Iterator[tuple[np.ndarray, str]]:
    for child, own in zip(children, inputs, strict=True):
        if own.invalid_rows is not Inputs().invalid_rows:  # which saves a copy of the child's columns
            yield from own.invalid_rows(batch.of_columns(child.columns))


def _prepared(child: Child, context: Context) -> Module:
    context = context.of_columns(child.columns)._replace(live=context.live.repeat(child.n_subcomponents or 1))
    module = child.module.prepare(context)
    if context.prior is None:
        return module
    if not module.inputs().prior:
        return replace(module, _pseudo_rows=PseudoRows.of(context)) if isinstance(module, Family) else module
    if not supports(module, "prior"):
        raise no_prior(module)
    return module


def descendants(module: Module) -> Iterator[Module]:
    """The module, and all that it is made of."""
    yield module
    for child in module.children().values() if isinstance(module, Composite) else ():
        yield from descendants(child.module)


def unsupported_cells(module: Module, missing: np.ndarray) -> np.ndarray:
    """Of a mask of missing cells, those that the module cannot do without."""
    if not module.missing_cells:
        # A row that has none of a family's columns never reaches it.
        return missing & ~missing.all(axis=1, keepdims=True) if isinstance(module, Family) else missing
    found = np.zeros_like(missing)
    for _, child in module._families() if isinstance(module, Composite) else ():
        columns = slice(None) if child.columns is None else list(child.columns)
        found[:, columns] = unsupported_cells(child.module, missing[:, columns])
    return found


def normalised(module: Module, params: Params) -> Params:
    """The parameters, with those that are stored as they are made to meet their constraints' equalities. Traced."""
    if isinstance(module, Composite):
        return module.join(params, [normalised(child.module, own) for child, own in module.each(params)])
    if type(module).estimates is not Module.estimates:
        return params
    constraints = {name: param.constraint for name, param in module.parameters().items() if param.stored is None}
    leaves = [constraints.get(name, REAL).normalised(leaf) for name, leaf in named_leaves(params)]
    return jax.tree.unflatten(jax.tree.structure(params), leaves)
