"""Labels of the cells: answers, foils and relations."""
