"""Two captures in, one outcome out: the verdict, the findings, and what was and was not compared."""
