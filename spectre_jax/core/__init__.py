"""Plain data that every layer shares: configs, requests, token trees and batches. It imports no other package."""
