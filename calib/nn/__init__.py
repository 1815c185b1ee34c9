"""The layers that networks share. All of them need torch."""
