"""What is asked for and what is promised: the config, the contract and the kinds of output."""
