"""Fine-tune, decompose and compare BERT-family encoders."""
