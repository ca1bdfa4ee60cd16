"""The drafter's side: it takes targets' orders, holds their requests and grows draft trees."""
