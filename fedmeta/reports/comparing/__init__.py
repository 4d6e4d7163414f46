"""Many runs on one page: attacks against defences, with intervals over seeds."""
