"""All that is known of the packages that the first release wrote."""
