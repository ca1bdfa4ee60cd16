"""Plain data that every layer shares: requests, token trees and batches. It imports no other package."""
