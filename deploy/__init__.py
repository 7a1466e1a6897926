"""Ways to run Perdure that are not part of the installed package."""
