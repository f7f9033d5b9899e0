"""The methods: how one step is taken. Each family has one stepper, driven by its tableaux."""
