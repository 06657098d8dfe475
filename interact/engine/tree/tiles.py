"""Groups the rows of a batch into attention tiles.

Gathering each row's path from the KV cache separately would copy a shared prefix once per row. Adjacent rows have most
of their ancestors in common, so a tile of them gathers the union of their paths once. Its attention is then one dense
matmul of rows by keys, with a mask that restricts each row to its path.
"""

import itertools
import math

import numpy as np
from jaxtyping import Bool, Int

from interact.engine.prompts import PADDING
from interact.engine.tree.prefix_tree import NodePaths, compute_path_lengths

GATHER_COST_IN_QUERIES = 8
"""Gathering one key for a tile costs about as much as multiplying it with this many queries."""
TILE_WIDTH_ALIGNMENT = 8
"""A tile's key count is a multiple of this value, which attention kernels prefer."""


class TileLayout:
    """The rows and the KV cache slots of each tile. All tiles are padded to one height (rows) and one width (keys).

    A "lane" is one row of one tile, with the flat index `tile * height + offset`. Padding lanes repeat a row.
    """

    def __init__(self, paths: NodePaths) -> None:
        self.positions = compute_path_lengths(paths) - 1
        """The sequence position of each row's token."""
        self.rows: Int[np.ndarray, "tile height"] = group_rows_into_tiles(paths)
        tile_count, height = self.rows.shape

        # The prefix that all rows share, such as in-context examples, fills the first columns of every tile. It is
        # excluded from the sort below.
        ancestors = paths[:, : self.positions.min()]
        self._prefix_length = int((ancestors == ancestors[0]).all(0).cumprod().sum())
        prefix_nodes = np.tile(paths[0, : self._prefix_length], (tile_count, 1))

        # List every (lane, node) pair after that prefix, as in a sparse COO matrix.
        suffixes = paths[self.rows.ravel(), self._prefix_length :]
        self._pair_lanes, suffix_positions = np.nonzero(suffixes != PADDING)
        self._pair_positions = self._prefix_length + suffix_positions
        pair_nodes = suffixes[self._pair_lanes, suffix_positions]
        pair_tiles = self._pair_lanes // height

        # A tile has one column for each distinct node of its lanes. One sort deduplicates all tiles at once.
        node_count = int(suffixes.max()) + 1
        unique_codes, pair_to_unique = np.unique(pair_tiles * node_count + pair_nodes, return_inverse=True)
        unique_tiles, unique_nodes = np.divmod(unique_codes, node_count)
        tile_starts = np.searchsorted(unique_tiles, np.arange(tile_count))
        unique_columns = self._prefix_length + np.arange(len(unique_codes)) - tile_starts[unique_tiles]
        self._pair_columns = unique_columns[pair_to_unique]

        # Padding columns repeat a real node: an unwritten slot could contain NaN, which an additive mask propagates.
        width = _align_width(unique_columns.max() + 1)
        self.nodes: Int[np.ndarray, "tile key"] = np.repeat(unique_nodes[tile_starts, None], width, axis=1)
        self.nodes[:, : self._prefix_length] = prefix_nodes
        self.nodes[unique_tiles, unique_columns] = unique_nodes

    def build_mask(self, sliding_window: int | None) -> Bool[np.ndarray, "tile height key"]:
        """Return True for the keys that a lane must not attend to: those off its path or outside `sliding_window`."""
        window_starts = self.positions[self.rows.ravel()] + 1 - (sliding_window or math.inf)
        is_masked = np.ones((self.rows.size, self.nodes.shape[1]), dtype=bool)
        is_masked[:, : self._prefix_length] = np.arange(self._prefix_length) < window_starts[:, None]
        is_masked[self._pair_lanes, self._pair_columns] = self._pair_positions < window_starts[self._pair_lanes]
        return is_masked.reshape(*self.rows.shape, -1)

    def map_positions_to_columns(self) -> Int[np.ndarray, "row position"]:
        """Return the tile column of each position on each row's path. Later positions map to the tile width."""
        columns = np.full((self.rows.size, self.positions.max() + 1), self.nodes.shape[1])
        columns[:, : self._prefix_length] = np.arange(self._prefix_length)
        columns[self._pair_lanes, self._pair_positions] = self._pair_columns
        return columns[np.ravel_multi_index(self.locate_rows(), self.rows.shape)]

    def locate_rows(self) -> tuple[Int[np.ndarray, " row"], Int[np.ndarray, " row"]]:
        """Return each row's tile index and its offset in that tile, ignoring padding lanes."""
        _, first_lanes = np.unique(self.rows, return_index=True)
        return np.divmod(first_lanes, self.rows.shape[1])


def group_rows_into_tiles(paths: NodePaths) -> Int[np.ndarray, "tile height"]:
    """Group adjacent rows into tiles, at the candidate tile width with the lowest estimated attention cost.

    A tile ends early where the next row would add too many nodes, and is padded by repeating its last row.

    >>> branch_starts = [99] * 5 + [199] * 4
    >>> paths = np.array([[*range(start, start + 30), leaf] for leaf, start in enumerate(branch_starts)])
    >>> group_rows_into_tiles(paths)
    array([[0, 1, 2, 3, 4],
           [5, 6, 7, 8, 8]])
    """
    max_length = paths.shape[1]
    lengths = compute_path_lengths(paths)
    new_node_counts = ((paths[1:] != paths[:-1]) & (paths[1:] != PADDING)).sum(1)
    cumulative_node_counts = np.append(0, new_node_counts).cumsum()
    # A tile of n rows is about max_length + n * new_nodes_per_row wide, and costs width * (n + GATHER_COST_IN_QUERIES).
    # The cost per row is minimal where n * new_nodes_per_row equals optimal_extra_width. Real trees are irregular, so
    # several widths around that optimum are evaluated.
    new_nodes_per_row = max(1, cumulative_node_counts[-1] / len(paths))
    optimal_extra_width = math.sqrt(GATHER_COST_IN_QUERIES * max_length * new_nodes_per_row)
    widths = sorted({_align_width(max_length + factor * optimal_extra_width) for factor in (0.3, 0.6, 1, 1.5, 2)})
    tilings = [_split_rows(cumulative_node_counts, lengths, width) for width in widths]
    costs = [
        len(tiling) * width * (tiling.shape[1] + GATHER_COST_IN_QUERIES)
        for tiling, width in zip(tilings, widths, strict=True)
    ]
    return tilings[int(np.argmin(costs))]


def _split_rows(cumulative_node_counts: np.ndarray, lengths: np.ndarray, width: int) -> Int[np.ndarray, "tile height"]:
    """Split the rows greedily into tiles of at most `width` nodes.

    A tile contains its first row's whole path, plus the nodes that each later row adds to its predecessor's.
    """
    stop_by_start = np.searchsorted(cumulative_node_counts, cumulative_node_counts + width - lengths, "right").tolist()
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(stop_by_start[bounds[-1]])
    # Runs above the 75th percentile of heights become several tiles, so that they do not force padding on all others.
    height = int(np.quantile(np.diff(bounds), 0.75, method="higher"))
    spans = [(first, stop - 1) for start, stop in itertools.pairwise(bounds) for first in range(start, stop, height)]
    first_rows, last_rows = np.array(spans).T
    return np.minimum(first_rows[:, None] + np.arange(height), last_rows[:, None])


def _align_width(width: float | np.integer) -> int:
    return TILE_WIDTH_ALIGNMENT * math.ceil(width / TILE_WIDTH_ALIGNMENT)
