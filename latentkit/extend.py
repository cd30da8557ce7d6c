"""All that the built-in families, latent structures and models are made from, for those who write their own.

The base classes `Model`, `Family`, `Distribution`, `Latent` and `Algorithm` are in `latentkit` itself.
"""

from latentkit._compile.hoist import hoist
from latentkit._compile.rewriting import with_short_sums_written_out
from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed
from latentkit._util.checks import counted, estimate, listed, one_of, whole_number
from latentkit.core import emission, simplex
from latentkit.core.batch import SHORT, Extent
from latentkit.core.composite import Child, Composite
from latentkit.core.constraints import Constraint, Interval, Ordered, Positive, PositiveDefinite, Simplex, as_constraint
from latentkit.core.family import PseudoRows, as_family
from latentkit.core.fixed import count_fixed, overwrite, project, share_remainder
from latentkit.core.latent import Emissions, EmissionsAt, Marginals, ObjectiveAt, Sequential, Visit
from latentkit.core.latent_model import MAX_COMPONENTS, History, LatentAndFamily, Predictive, by_component
from latentkit.core.model import Imputing
from latentkit.core.module import Module, Node, count_free, replace, title, with_fixed
from latentkit.core.newton import newton_step
from latentkit.core.numerics import (
    NEVER,
    AnyArray,
    divide,
    log,
    log_gamma,
    matmul,
    namespace,
    narrow_log,
    possible,
    root,
    small_inverses,
    take,
)
from latentkit.core.parameters import COLUMN, COMPONENT, Axis, Estimates, Over, Param, Params, Role, Stats, Stored
from latentkit.core.records import BOUNDARY, UNIDENTIFIED, Collapse, Context, Diagnosis, Evidence, Hints, Inputs
from latentkit.core.rules import (
    Draw,
    Edit,
    Either,
    Mode,
    Posterior,
    Rule,
    Tempered,
    add_by_label,
    mode,
    one_hot,
    only_known,
)
from latentkit.data.buffers import ranges
from latentkit.data.dataset import Dataset
from latentkit.data.moments import as_correlations, moments
from latentkit.data.schema import Alphabet, Expected, Labels, Schema, Support, as_alphabet
from latentkit.data.summary import SAMPLE, Summary
from latentkit.families.regression.design import Design
from latentkit.latent.gates import Gate
from latentkit.latent.markov.inference import Chain, ChainCounts
from latentkit.partitions.moves import Move, Moves
from latentkit.partitions.starts import (
    Partition,
    Points,
    centres_of,
    kmeans,
    kmeans_plus_plus,
    random_labels,
    random_rows,
    smoothed,
    weighted_choice,
    whitened,
)
from latentkit.partitions.strategy import Strategy

# fmt: off
__all__ = [  # noqa: RUF022
    # Describing estimates
    "Param", "Axis", "Over", "COMPONENT", "COLUMN", "Role", "Stored", "Estimates", "Params", "Stats", "Constraint",
    "Positive", "Interval", "Simplex", "Ordered", "PositiveDefinite", "as_constraint", "count_fixed", "overwrite",
    "project", "share_remainder",
    # What a module reads, and what it tells the engine
    "Context", "Inputs", "Hints", "Collapse", "Diagnosis", "Evidence", "BOUNDARY", "UNIDENTIFIED", "Alphabet",
    "Expected", "Labels", "Schema", "Support", "as_alphabet", "SAMPLE", "Summary", "Dataset", "Extent", "SHORT",
    # Modules, and modules that are made of others
    "Module", "Node", "count_free", "replace", "title", "with_fixed", "Child", "Composite", "PseudoRows", "as_family",
    "Imputing", "emission",
    # Latent structures
    "Emissions", "EmissionsAt", "Marginals", "ObjectiveAt", "Sequential", "Visit", "History", "LatentAndFamily",
    "MAX_COMPONENTS", "Predictive", "by_component", "Gate", "Chain", "ChainCounts", "Design",
    # Rules that assign rows to components
    "Rule", "Posterior", "Mode", "Draw", "Tempered", "Either", "Edit", "add_by_label", "mode", "one_hot", "only_known",
    # Starts and moves
    "Strategy", "Move", "Moves", "Partition", "Points", "centres_of", "kmeans", "kmeans_plus_plus", "weighted_choice",
    "random_labels", "random_rows", "smoothed", "whitened",
    # Arithmetic
    "AnyArray", "NEVER",
    "divide", "log", "log_gamma", "matmul", "namespace", "narrow_log", "possible", "root", "small_inverses",
    "take", "newton_step", "simplex", "as_correlations", "moments", "ranges",
    # Compilation
    "compiled", "Packed", "hoist", "with_short_sums_written_out",
    # Checks of arguments, and the words for messages
    "counted", "estimate", "listed", "one_of", "whole_number",
]
# fmt: on
