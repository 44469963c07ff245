"""The release checklist: environment, function, accuracy and performance, with a report."""
