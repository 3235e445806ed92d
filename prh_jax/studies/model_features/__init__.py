"""What a survey and a trajectory share: samples, models of any origin, features and scores."""
