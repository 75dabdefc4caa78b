"""scikit-learn: a search over a pipeline on a data frame, boosters in a vote, and a loop around `partial_fit`."""

import numpy as np
import pandas
from fingerprint import show
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import GridSearchCV, StratifiedKFold, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

np.random.seed(0)
people = pandas.DataFrame(np.random.normal(size=(120, 2)), columns=["age", "income"])
people["city"] = np.random.choice(["Lima", "Oslo", "Pune"], len(people))
labels = (people["age"] + np.random.normal(size=len(people)) > 0).astype(int)
people.loc[::9, "income"] = np.nan
train, test, train_labels, _ = train_test_split(people, labels, stratify=labels)

columns = make_column_transformer(
    (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "income"]),
    (OneHotEncoder(), ["city"]),
)
voters = [
    ("forest", RandomForestClassifier(4)),
    ("xgboost", XGBClassifier(n_estimators=3, subsample=0.5)),
    ("lightgbm", LGBMClassifier(n_estimators=3, verbose=-1)),
]
model = Pipeline([("columns", columns), ("vote", VotingClassifier(voters, voting="soft"))])
search = GridSearchCV(model, {"vote__forest__max_depth": [2, 4]}, cv=StratifiedKFold(2, shuffle=True))
search.fit(train, train_labels)

features = search.best_estimator_["columns"].transform(train)
online = SGDClassifier()
for _ in range(4):
    online.partial_fit(features, train_labels, classes=[0, 1])
show(search.predict_proba(test), online.coef_)
