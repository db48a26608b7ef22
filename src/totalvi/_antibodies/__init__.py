"""Parsing of antibody names, and the table of antigens."""
