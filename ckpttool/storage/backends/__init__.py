"""Talks to local disks and to object stores."""
