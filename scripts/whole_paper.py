"""Every section and appendix of the paper on compositional tasks, loading each model once."""

from importlib import import_module
from pathlib import Path

import common

if __name__ == "__main__":
    # The appendices go first, since their sweeps include the main text's.
    names = [
        path.stem for kind in ("appendix", "section") for path in sorted(Path(__file__).parent.glob(f"{kind}_*.py"))
    ]
    common.run_scripts(
        __doc__,
        {name: (import_module(name).compute_tables, import_module(name).draw_figures) for name in names},
        min_replicate_count=2,
    )
