"""What keeps a faulty driver from giving a wrong number, or from ending a second process."""
