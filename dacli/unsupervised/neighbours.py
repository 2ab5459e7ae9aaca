"""Neighbour searches in bounded memory: DBSCAN (Ester et al., 1996) and the k nearest neighbours.

scikit-learn's DBSCAN stores every neighbourhood, which is tens of gigabytes for 100,000 rows in a few dense
clusters. This one visits pairs of cells of nearby rows, skips those that are too far apart or already
connected, and stores no neighbourhood. Its core rows, their clusters and the noise are exactly DBSCAN's.
"""

from collections.abc import Callable
from functools import partial
from threading import Lock

import numpy as np

from dacli.arrays import Bools, Floats, Ints
from dacli.parallel.threads import map_threads
from dacli.progress import track_progress
from dacli.unsupervised.pca import fit_principal_axes
from dacli.unsupervised.rows import MAX_THREADS, map_rows, subsample_rows

NOISE = -1
_MAX_CELL_ROWS = 512
_BOX_AXES = 12
_RADIUS_TOLERANCE = 1 + 1e-9
"""Keeps rows at exactly the radius, as on a grid, neighbours."""
_MAX_TREE_COLUMNS = 5
"""With more columns, a k-d tree visits most of its leaves."""
_TREE_QUERY_ROWS = 4000
_MAX_SEARCH_MULTIPLICATIONS = 1.5e11
_SELECTION_COST = 200
"""Selecting the nearest rows costs as much as this many more columns."""
_BLOCK_PAIRS = 2_000_000


class _Cells:
    """A partition into groups of nearby rows, each with a bounding box along the principal axes."""

    def __init__(self, values: Floats, jobs: int = 1) -> None:
        if values.shape[1] > _BOX_AXES and len(values) > _MAX_CELL_ROWS:
            sample = subsample_rows(values, 1000, np.random.default_rng(0))
            values = values @ fit_principal_axes(sample, _BOX_AXES).axes[:_BOX_AXES].T
        self.rows, self.jobs = _split_rows(values, np.arange(len(values))), jobs
        self.lower = np.array([values[rows].min(axis=0) for rows in self.rows])
        self.upper = np.array([values[rows].max(axis=0) for rows in self.rows])

    def process_all(self, function: Callable[[int], None], description: str) -> None:
        """Call `function` with each cell's index, on `jobs` threads."""
        cells = range(len(self.rows))
        list(track_progress(map_threads(function, cells, self.jobs), description, len(cells)))

    def find_nearby(self, cell: int, radius: float) -> Ints:
        """Return the cells whose boxes are within `radius` of that of `cell`, nearest first."""
        gaps = np.maximum(0, np.maximum(self.lower - self.upper[cell], self.lower[cell] - self.upper))
        nearby = np.flatnonzero(np.linalg.norm(gaps, axis=1) <= radius)
        centres = self.lower + self.upper
        return nearby.take(np.argsort(np.linalg.norm(centres[nearby] - centres[cell], axis=1)))


def _split_rows(values: Floats, rows: Ints) -> list[Ints]:
    """Bisect `rows` recursively along the column of largest variance."""
    if len(rows) <= _MAX_CELL_ROWS:
        return [rows]
    coordinates = values[rows, values[rows].var(axis=0).argmax()]
    order = np.argsort(coordinates)
    # A split at the widest gap near the median tends to separate clusters, which keeps the boxes small.
    quarter = len(rows) // 4
    split = quarter + 1 + np.diff(coordinates[order[quarter:-quarter]]).argmax()
    return _split_rows(values, rows[order[:split]]) + _split_rows(values, rows[order[split:]])


def _compute_squared_distances(first: Floats, second: Floats) -> Floats:
    """Return (first rows, second rows). Rounding can make an entry slightly negative."""
    origin = first[0]  # A nearby origin avoids cancellation between large squares.
    first, second = first - origin, second - origin
    squares: Floats = (-2 * first) @ second.T
    squares += np.einsum("ij,ij->i", first, first)[:, None]
    squares += np.einsum("ij,ij->i", second, second)
    return squares


def run_dbscan(values: Floats, radius: float, min_samples: int, jobs: int = 1) -> tuple[Ints, Bools]:
    """Return each row's cluster, arbitrarily numbered, or `NOISE`; and the mask of core rows."""
    values = np.ascontiguousarray(values)  # Cells gather whole rows.
    cells, radius = _Cells(values, jobs), radius * _RADIUS_TOLERANCE
    is_core = _find_core_rows(values, cells, radius, min_samples)
    labels = _label_core_rows(values, cells, is_core, radius)
    return _propagate_labels(values, cells, labels, radius), is_core


def find_nearest_labels(values: Floats, anchors: Floats, anchor_labels: Ints, radius: float) -> Ints:
    """Return for each row the label of the nearest anchor within `radius`, or `NOISE`."""
    points = np.concatenate([values, anchors])
    labels = np.concatenate([np.full(len(values), NOISE), anchor_labels])
    return _propagate_labels(points, _Cells(points), labels, radius * _RADIUS_TOLERANCE)[: len(values)]


def _find_core_rows(values: Floats, cells: _Cells, radius: float, min_samples: int) -> Bools:
    """Count each row's neighbours up to `min_samples`. Two sparse cells are compared once for both."""
    counts, lock = np.zeros(len(values), dtype=int), Lock()
    is_counted = np.zeros((len(cells.rows),) * 2, dtype=bool)

    def count_neighbours(cell: int) -> None:
        cell_rows = cells.rows[cell]
        for other in cells.find_nearby(cell, radius):
            with lock:
                pending_rows = cell_rows[counts[cell_rows] < min_samples]
                if not len(pending_rows):
                    return
                if is_counted[cell, other]:
                    continue
                is_counted[cell, other] = True
                is_mutual = 2 * len(pending_rows) > len(cell_rows) and not is_counted[other, cell]
                is_counted[other, cell] |= is_mutual
            rows, other_rows = cell_rows if is_mutual else pending_rows, cells.rows[other]
            is_close = _compute_squared_distances(values[rows], values[other_rows]) <= radius**2
            if is_close.any():
                row_counts, other_counts = is_close.sum(axis=1), is_close.sum(axis=0) if is_mutual else 0
                with lock:
                    counts[rows] += row_counts
                    counts[other_rows] += other_counts

    cells.process_all(count_neighbours, "Counting neighbours")
    return counts >= min_samples


def _label_core_rows(values: Floats, cells: _Cells, is_core: Bools, radius: float) -> Ints:
    """Label the connected components of the core rows, with a union-find forest."""
    parents, lock = np.arange(len(values)), Lock()
    core_rows = [rows[is_core[rows]] for rows in cells.rows]

    def connect_cell(cell: int) -> None:
        rows, nearby = core_rows[cell], cells.find_nearby(cell, radius)
        for other in nearby[nearby <= cell]:
            if not len(rows) or not len(other_rows := core_rows[other]):
                continue
            combined_rows = np.concatenate([rows, other_rows])
            with lock:
                if not np.ptp(_find_roots(parents, combined_rows)):
                    continue
            is_close = _compute_squared_distances(values[rows], values[other_rows]) <= radius**2
            if is_close.any():
                with lock:
                    _merge_trees(parents, _find_roots(parents, combined_rows), is_close)

    cells.process_all(connect_cell, "Joining clusters")
    return np.where(is_core, _find_roots(parents, np.arange(len(values))), NOISE)


def _find_roots(parents: Ints, rows: Ints) -> Ints:
    """Return the root of each of `rows`, and compress their paths."""
    roots = parents[rows]
    while ((ancestors := parents[roots]) != roots).any():
        roots = ancestors
    parents[rows] = roots
    return roots


def _merge_trees(parents: Ints, roots: Ints, is_close: Bools) -> None:
    """Merge the trees of close rows. `roots` are those of the rows of `is_close`, and then of its columns."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    nodes, node_indices = np.unique(roots, return_inverse=True)
    sources, targets = np.split(node_indices, [len(is_close)])
    rows, columns = np.divmod(np.flatnonzero(is_close & (sources[:, None] != targets)), len(targets))
    if len(rows):
        graph = coo_array((np.ones(len(rows), bool), (sources[rows], targets[columns])), (len(nodes),) * 2)
        components = connected_components(graph, directed=False)[1]
        parents[nodes] = nodes[np.unique(components, return_index=True)[1]][components]


def _propagate_labels(values: Floats, cells: _Cells, labels: Ints, radius: float) -> Ints:
    """Give each unlabelled row the label of the nearest labelled one within `radius`."""
    new_labels, best_squares = labels.copy(), np.full(len(values), radius**2)
    labelled_rows = [rows[labels[rows] != NOISE] for rows in cells.rows]

    def label_cell(cell: int) -> None:
        rows = cells.rows[cell][labels[cells.rows[cell]] == NOISE]
        for other in cells.find_nearby(cell, radius):
            if len(rows) and len(other_rows := labelled_rows[other]):
                squares = _compute_squared_distances(values[rows], values[other_rows])
                min_squares = squares.min(axis=1)
                is_nearer = min_squares <= best_squares[rows]
                best_squares[rows[is_nearer]] = min_squares[is_nearer]
                new_labels[rows[is_nearer]] = labels[other_rows[squares[is_nearer].argmin(axis=1)]]

    cells.process_all(label_cell, "Assigning rows")
    return new_labels


def find_nearest_neighbours(points: Floats, count: int, jobs: int = 1) -> tuple[Floats, Ints]:
    """Return the increasing distances to each row's nearest other rows and their indices, (rows, count) each.

    With many rows and many columns, a row is compared only with nearby cells, which keeps the time linear
    and can overstate a distance. The rows that then appear farthest out are compared with all.
    """
    if points.shape[1] <= _MAX_TREE_COLUMNS:
        return _search_tree(points, count, jobs)
    candidate_count = int(_MAX_SEARCH_MULTIPLICATIONS / len(points) / (points.shape[1] + _SELECTION_COST))
    candidate_count = max(candidate_count, 2 * count + 2)
    if candidate_count >= len(points):
        return _search_candidates(points, np.arange(len(points)), slice(None), count, jobs)
    cells = _Cells(points, min(jobs, MAX_THREADS))
    centres = np.array([points[rows].mean(axis=0) for rows in cells.rows])
    sizes = np.array([len(rows) for rows in cells.rows])
    distances, indices = np.empty((len(points), count)), np.empty((len(points), count), dtype=int)

    def search_cell(cell: int) -> None:
        order = np.argsort(_compute_squared_distances(centres[[cell]], centres)[0])
        nearby = order[: 1 + np.searchsorted(np.cumsum(sizes[order]), candidate_count)]
        rows, candidates = cells.rows[cell], np.concatenate([cells.rows[other] for other in nearby])
        distances[rows], indices[rows] = _search_candidates(points, rows, candidates, count)

    cells.process_all(search_cell, "Finding neighbours")
    farthest = np.argsort(distances[:, -1])[-candidate_count // 4 :]
    distances[farthest], indices[farthest] = _search_candidates(points, farthest, slice(None), count, jobs)
    return distances, indices


def _search_tree(points: Floats, count: int, jobs: int) -> tuple[Floats, Ints]:
    """Search a k-d tree. Duplicate rows would fill one leaf, so it holds at most `count` + 1 of each."""
    from scipy.spatial import KDTree

    order = np.lexsort(points.T)
    ordered = points[order]
    is_needed = (ordered[count + 1 :] != ordered[: -count - 1]).any(axis=1)
    tree_rows = order[np.r_[[True] * (count + 1), is_needed]]
    query = partial(KDTree(points[tree_rows]).query, k=range(2, count + 2))
    distances, indices = map_rows(query, ordered, "Searching", jobs=jobs, block_size=_TREE_QUERY_ROWS)
    inverse_order = np.argsort(order)
    return distances[inverse_order], tree_rows[indices[inverse_order]]


def _search_candidates(
    points: Floats, rows: Ints, candidates: Ints | slice, count: int, jobs: int = 1
) -> tuple[Floats, Ints]:
    """Find the nearest `candidates` to each of `rows`, which are a subset of them, by brute force."""
    targets, target_rows = points[candidates], np.arange(len(points))[candidates]
    squared_norms = np.vecdot(targets, targets)

    def search_block(block: Ints) -> tuple[Floats, Ints]:
        distances, nearest = select_nearest(points[block], targets, squared_norms, count + 1)
        return distances[:, 1:], target_rows[nearest[:, 1:]]

    # Each block reads all targets, so one of wide rows needs several queries to amortise that.
    block_size = max(min(32, points.shape[1]), _BLOCK_PAIRS // len(targets))
    return map_rows(search_block, rows, "Comparing rows", jobs=jobs, block_size=block_size)


def select_nearest(
    queries: Floats, targets: Floats, squared_norms: Floats, count: int
) -> tuple[Floats, Ints]:
    """Return the increasing distances to the `count` nearest `targets`, and their indices.

    `squared_norms` are those of `targets`, whose dtype sets the precision of the search.
    """
    squares = (-2 * queries).astype(targets.dtype) @ targets.T
    squares += squared_norms
    nearest = np.argpartition(squares, count - 1, axis=1)[:, :count]
    squares = np.take_along_axis(squares, nearest, axis=1)
    order = np.argsort(squares, axis=1)
    squares = np.take_along_axis(squares, order, axis=1) + np.vecdot(queries, queries)[:, None]
    return np.sqrt(np.maximum(squares, 0)), np.take_along_axis(nearest, order, axis=1)
