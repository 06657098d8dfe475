"""Experiments on a design. `Study` is the public facade, and each experiment has a module."""

from interact.study.study import Study

__all__ = ["Study"]
