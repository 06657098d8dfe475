"""Function vectors: extraction, transfer between templates, and an audit of the pooled correlation."""

# Tasks and the audit need no model, so torch is imported only with the other names.
lazy from interact.fv.audit_statistics import Audit, audit, dissociations
lazy from interact.fv.extraction.vectors import extract, generate
lazy from interact.fv.saving import load_vector, save_vector
lazy from interact.fv.study import Study
lazy from interact.fv.tasks.task import TASKS, Task, load_task

__all__ = [
    "TASKS",
    "Audit",
    "Study",
    "Task",
    "audit",
    "dissociations",
    "extract",
    "generate",
    "load_task",
    "load_vector",
    "save_vector",
]
