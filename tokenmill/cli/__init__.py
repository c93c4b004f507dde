"""The command line: `tokenmill train|encode|validate`, and the three scripts."""
