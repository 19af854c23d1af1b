"""What a training run is besides its weights, once for all formats: optimizer, groups, schedule, batch, vocabulary."""
