"""Loads any checkpoint into the state dict of a running job, at the topology that the job has."""
