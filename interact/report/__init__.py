"""The report on any design: findings derived from stored tables, and the HTML page. It needs no model."""
