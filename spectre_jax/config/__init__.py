"""What is settled before an engine starts: its options, the model's architecture and the scheduler's sizes."""
