import numpy as np
import pytest

ROW_COLUMNS = ["component", "at", "term"]
STEP_SIZE = 0.01


def compute_central_difference(study, row, score):
    """Return the derivative of `score` with respect to ablating the term of `row`, by central differences."""
    edits = {str(step): lambda phi, terms, step=step: phi - step * terms[row.term] for step in (STEP_SIZE, -STEP_SIZE)}
    forward_score, backward_score = study.edit(edits, components=row.component, at=row.at)[score]
    return (forward_score - backward_score) / (2 * STEP_SIZE)


def assert_trace_is_correct(study, score, edges=12, checked_row_count=3):
    """Check the largest estimates against central differences, and that each row's edges sum to its estimate."""
    frame = study.trace(score=score, verify=0, edges=edges)
    rows = frame[frame.reader.isna()]
    for name_pattern in (".H", "MLP", "embedding"):
        for row in rows[rows.component.str.contains(name_pattern, regex=False)].head(checked_row_count).itertuples():
            assert row.estimate == pytest.approx(compute_central_difference(study, row, score), rel=0.02, abs=3e-4), row
    sums = frame.groupby(ROW_COLUMNS).edge_estimate.sum(min_count=1).dropna()
    assert len(sums) == edges
    np.testing.assert_allclose(sums, rows.set_index(ROW_COLUMNS).estimate[sums.index], rtol=2e-3)
    assert all(weight.grad is None for weight in study.model.parameters())
    return frame
