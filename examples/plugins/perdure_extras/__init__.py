"""One plug-in for each of Perdure's five seams, written with its public names alone."""
