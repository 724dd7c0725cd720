"""The work of one comparison: which evidence is gathered on which cases, and in what order."""
