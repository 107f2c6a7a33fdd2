"""Results as text: tables for the terminal and for papers, CSV and JSON."""
