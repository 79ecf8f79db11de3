"""Two checks that a plan is right: a proof on its layouts, and a checker of the programs that run."""
