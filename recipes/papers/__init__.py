"""What paper.py and companion.py are made of. These modules are not scripts."""
