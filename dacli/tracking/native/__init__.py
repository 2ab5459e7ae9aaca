"""The compiled tracker: `flatten` turns an Xsuite line into a program, and `cpu` runs it."""
