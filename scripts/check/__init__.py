"""Scripts that search for wrong answers, for longer than the tests can."""
